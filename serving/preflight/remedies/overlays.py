"""Builds an engine with a subset of the patches, as a symlink tree over an installed engine that stays unchanged."""

from collections.abc import Collection
from pathlib import Path

from serving.patching.applier import installed_upstreams
from serving.patching.diffs import FileDiff
from serving.patching.installation import Installation
from serving.patching.series import Patch, read_series


class PatchOverlays:
    """Overlays for one interpreter, which may be fully patched or stock."""

    def __init__(self, python: Path) -> None:
        self._series = [(found, read_series(upstream.patch_folder)) for upstream, found in installed_upstreams(python)]
        self.patches: list[Patch] = [patch for _, series in self._series for patch in series]

    def write(self, folder: Path, names: Collection[str]) -> Path:
        """Writes a folder that, when first on PYTHONPATH, gives the engine exactly the named patches."""
        folder.mkdir()
        for installed, series in self._series:
            steps: dict[str, list[tuple[str, FileDiff]]] = {}
            for patch in series:
                for diff in patch.files:
                    steps.setdefault(diff.path, []).append((patch.name, diff))
            for path, diffs in steps.items():
                text = _stock_text(installed, path, [diff for _, diff in diffs])
                for diff in (diff for name, diff in diffs if name in names):
                    text = diff.apply(text)
                if text != installed.read(path):
                    _write_file(folder, installed.site_packages, Path(path), text)
        return folder


def _stock_text(installed: Installation, path: str, diffs: list[FileDiff]) -> str:
    text = installed.read(path)
    if not installed.is_stock(path, text):
        for diff in reversed(diffs):
            text = diff.reversed().apply(text)
    return text


def _write_file(root: Path, original: Path, path: Path, text: str) -> None:
    """Writes one file into the overlay. Its parents become real folders, with symlinks to their other entries."""
    for parent in reversed(path.parents[:-1]):
        here = root / parent
        if here.is_symlink():
            here.unlink()
        if not here.exists():
            here.mkdir()
            for entry in (original / parent).glob("*"):
                (here / entry.name).symlink_to(entry)
    (root / path).unlink(missing_ok=True)
    if text:
        (root / path).write_bytes(text.encode(errors="surrogateescape"))
