"""Applies patch series to an installation, atomically and idempotently."""

import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from serving.catalog.pin import Upstream, current_pin
from serving.errors import PatchError
from serving.patching.diffs import ConflictError, FileDiff
from serving.patching.installation import Installation, find_installation
from serving.patching.series import Patch, read_series

_STAGED_SUFFIX = ".patchbay-new"


@dataclass(frozen=True)
class Change:
    file: Path
    before: str
    after: str
    patches: tuple[str, ...]


def installed_upstreams(python: Path) -> list[tuple[Upstream, Installation]]:
    """Return vLLM, and vllm-omni if installed, each with its release's patch series, or else the newest."""
    vllm, omni = (find_installation(python, name) for name in ("vllm", "vllm-omni"))
    if vllm is None:
        raise PatchError(f"vLLM is not installed in {python}. `patchbay engine install` builds an engine.")
    pairs = []
    for installed in filter(None, (vllm, omni)):
        named = [upstream for upstream in current_pin().all_upstreams() if upstream.name == installed.name]
        pairs.append((next((each for each in named if each.version == installed.release), named[0]), installed))
    return pairs


def pinned_upstreams(python: Path) -> list[tuple[Upstream, Installation]]:
    """Like `installed_upstreams`, but raises PatchError for a release that has no series."""
    pairs = installed_upstreams(python)
    for upstream, installed in pairs:
        if installed.release != upstream.version:
            versions = (other.version for other in current_pin().all_upstreams() if other.name == upstream.name)
            raise PatchError(
                f"{python} has {upstream.name} {installed.version}, but the patches are for {' and '.join(versions)}. "
                "Nothing was changed."
            )
    return pairs


def pending_changes(python: Path) -> list[Change]:
    """Return what applying would change. Raises PatchError for an unpinned version or a modified file."""
    return [
        change
        for upstream, installed in pinned_upstreams(python)
        for change in plan_changes(installed, read_series(upstream.patch_folder))
    ]


def apply_patches(python: Path) -> list[Change]:
    changes = pending_changes(python)
    write_changes(changes)
    if sources := [change.file for change in changes if change.file.suffix == ".py"]:
        # A read-only installation could not refresh this bytecode later.
        subprocess.run([python, "-m", "py_compile", *sources], check=True)
    return changes


def patched_texts(patch: Patch, read: Callable[[str], str]) -> dict[str, str]:
    """Return the new text of each file that the patch changes."""
    return {diff.path: diff.apply(read(diff.path)) for diff in patch.files}


def plan_changes(installed: Installation, series: Sequence[Patch]) -> list[Change]:
    steps_by_path: dict[str, list[tuple[str, FileDiff]]] = {}
    for patch in series:
        for diff in patch.files:
            steps_by_path.setdefault(diff.path, []).append((patch.name, diff))
    changes = []
    for path, steps in steps_by_path.items():
        before = after = installed.read(path)
        remaining = steps[_steps_applied(installed, path, before, [diff for _, diff in steps]) :]
        for name, diff in remaining:
            try:
                after = diff.apply(after)
            except ConflictError as error:
                raise PatchError(f"The patch '{name}' does not apply: {error}. Nothing was changed.") from None
        if remaining:
            changes.append(Change(installed.site_packages / path, before, after, tuple(name for name, _ in remaining)))
    return changes


def _steps_applied(installed: Installation, path: str, text: str, diffs: list[FileDiff]) -> int:
    """Return how many of a file's diffs are applied, by reversing them until it matches the wheel's hash."""
    for count in range(len(diffs) + 1):
        undone = text
        try:
            for diff in reversed(diffs[:count]):
                undone = diff.reversed().apply(undone)
        except ConflictError:
            continue
        if installed.is_stock(path, undone):
            return count
    raise PatchError(
        f"{installed.site_packages / path} has been modified: it is neither the file of {installed.name} "
        f"{installed.version} nor its patched form. Reinstall {installed.name}. Nothing was changed."
    )


def write_changes(changes: Sequence[Change]) -> None:
    """Replace the files, or roll back. Never write in place: they may be hard links into uv's cache or an engine."""
    replaced: list[Change] = []
    try:
        for change in changes:
            _stage(change.file, change.after)
        for change in changes:
            _staged(change.file).replace(change.file)
            replaced.append(change)
    except BaseException as error:
        for change in replaced:
            _restore(change)
        for change in changes:
            if _staged(change.file).is_file():
                _staged(change.file).unlink()
        if isinstance(error, OSError):
            raise PatchError(f"Cannot write {error.filename}: {error.strerror}. Nothing was changed.") from None
        raise


def _staged(file: Path) -> Path:
    return file.with_name(file.name + _STAGED_SUFFIX)


def _stage(file: Path, text: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = _staged(file)
    staged.write_bytes(text.encode(errors="surrogateescape"))
    if file.exists():
        shutil.copymode(file, staged)
    return staged


def _restore(change: Change) -> None:
    if change.before:
        _stage(change.file, change.before).replace(change.file)
    else:
        change.file.unlink()
