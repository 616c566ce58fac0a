"""The git repository in which a series is edited, with one commit per patch on top of upstream's source."""

import os
import re
import subprocess
from pathlib import Path

from serving.errors import PatchError, UsageError
from serving.patching.applier import patched_texts
from serving.patching.installation import Installation
from serving.patching.series import SERIES_FILE, SOURCE_SUFFIXES, listed_files, read_series

BASE_TAG = "upstream"
_NAME_TRAILER = re.compile(r"\n+Patch-name: *(\S+)[ \t]*$", re.MULTILINE)
# No user setting may change a diff's bytes, and git must not find a repository above the folder.
_GIT_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_IDENTITY = ("-c", "user.name=patchbay", "-c", "user.email=patchbay@localhost")


def git(folder: Path, *arguments: str, stdin: str | None = None, may_pause: bool = False) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment = inherited | _GIT_SETTINGS | {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent)}
    command = ["git", "-C", str(folder), *_IDENTITY, *arguments]
    try:
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise PatchError("Editing the series needs git.") from None
    except subprocess.CalledProcessError as error:
        if may_pause and is_rebasing(folder):
            return ""
        raise PatchError(f"git failed in {folder}: {error.stderr.strip()}") from None


def is_rebasing(folder: Path) -> bool:
    return any((folder / ".git" / state).exists() for state in ("rebase-merge", "rebase-apply"))


def commit_upstream(stock: Installation, folder: Path) -> None:
    package = stock.site_packages / stock.name.replace("-", "_")
    for source in package.rglob("*"):
        if source.suffix in SOURCE_SUFFIXES:
            path = str(source.relative_to(stock.site_packages))
            _write(folder / path, stock.read(path))
    git(folder, "config", "patchbay.upstream", stock.name)
    _commit(folder, f"{stock.name} {stock.version}")
    git(folder, "tag", "--force", BASE_TAG)


def create_patch_repo(stock: Installation, series_folder: Path, folder: Path) -> int:
    """Make `folder` a repository with upstream's source, tagged, and then one commit for each patch."""
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty. Name a new folder.")
    series = read_series(series_folder)
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch", "patches")
    # git would otherwise pack upstream's thousands of files in the background, while the folder is being removed.
    git(folder, "config", "gc.auto", "0")
    commit_upstream(stock, folder)
    for patch in series:
        for path, text in patched_texts(patch, lambda path: _read(folder / path)).items():
            _write(folder / path, text)
        _commit(folder, f"{patch.message}\n\nPatch-name: {patch.name}")
    return len(series)


def patch_repo_upstream(folder: Path) -> str:
    if not (folder / ".git").exists():
        raise UsageError(f"{folder} was not made by `patchbay patches edit`.")
    return git(folder, "config", "patchbay.upstream").strip()


def patch_repo_version(folder: Path) -> str:
    """Return the upstream version under the patches, from the base commit's subject."""
    return git(folder, "log", "-1", "--format=%s", BASE_TAG).split()[-1].partition("+")[0]


def export_patch_repo(folder: Path, series_folder: Path) -> list[str]:
    """Write the commits back as the series. Returns the names of the files that changed."""
    if git(folder, "status", "--porcelain", "--untracked-files=all", "--", ".", ":!*.pyc").strip():
        raise UsageError(f"{folder} has uncommitted changes, which an export would leave out. Commit them first.")
    if is_rebasing(folder):
        raise UsageError(f"A rebase is unfinished in {folder}. An export now would drop the commits after it.")
    files: dict[str, str] = {}
    for commit in git(folder, "rev-list", "--reverse", f"{BASE_TAG}..HEAD").split():
        name, text = _as_patch(folder, commit)
        if name in files:
            raise UsageError(f"Two commits would be {name}. Give one a different 'Patch-name:' line.")
        files[name] = text
    files[SERIES_FILE] = "".join(f"{name}\n" for name in files)
    # A file that the series does not list was never a commit here, so it is unfinished work and is kept.
    listed = listed_files(series_folder) if (series_folder / SERIES_FILE).exists() else []
    dropped = [path for path in sorted(series_folder.glob("*.patch")) if path.name in set(listed) - set(files)]
    changed = [name for name, text in files.items() if _read(series_folder / name) != text]
    for name in changed:
        _write(series_folder / name, files[name])
    for path in dropped:
        path.unlink()
    return changed + [path.name for path in dropped]


def patch_name(folder: Path, commit: str) -> str:
    message = _message(folder, commit)
    named = _NAME_TRAILER.search(message)
    return re.sub(r"[^a-z0-9]+", "-", (named[1] if named else message.partition("\n")[0]).lower()).strip("-")


def _message(folder: Path, commit: str) -> str:
    return git(folder, "log", "-1", "--format=%B", commit).strip()


def _as_patch(folder: Path, commit: str) -> tuple[str, str]:
    name, message = patch_name(folder, commit), _message(folder, commit)
    diff = git(folder, "diff-tree", "--patch", "--no-commit-id", "--no-renames", commit)
    if not diff:
        raise UsageError(f"The commit '{name}' changes nothing. Drop it.")
    # Blob ids would change in every later patch of a file whenever an earlier one is edited.
    diff = re.sub(r"^index [0-9a-f]+\.\.[0-9a-f]+.*\n", "", diff, flags=re.MULTILINE)
    return f"{name}.patch", f"{_NAME_TRAILER.sub('', message).strip()}\n\n{diff}"


def _commit(folder: Path, message: str) -> None:
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--cleanup=verbatim", "--file=-", stdin=message + "\n")


def _read(file: Path) -> str:
    return file.read_bytes().decode() if file.exists() else ""


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode(errors="surrogateescape"))
