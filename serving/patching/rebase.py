"""Rebases a patch series onto another upstream release, with `git rebase` in a patch repository."""

import shlex
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from serving.errors import PatchError
from serving.patching.installation import Installation
from serving.patching.patch_repo import BASE_TAG, commit_upstream, create_patch_repo, git, is_rebasing, patch_name


@dataclass(frozen=True)
class Conflict:
    patch: str
    files: tuple[str, ...]


def start_rebase(
    old: Installation, series_folder: Path, new: Installation, folder: Path, skip: Collection[str] = ()
) -> None:
    """Create a patch repository in `folder`, and rebase the series from `old` onto `new`, up to a conflict."""
    create_patch_repo(old, series_folder, folder)
    commits = git(folder, "rev-list", "--reverse", f"{BASE_TAG}..HEAD").split()
    steps = [f"pick {commit}\n" for commit in commits if patch_name(folder, commit) not in skip]
    old_base = git(folder, "rev-parse", BASE_TAG).strip()
    git(folder, "switch", "--quiet", "--detach", BASE_TAG)
    shutil.rmtree(folder / old.name.replace("-", "_"))
    commit_upstream(new, folder)
    # A release moves thousands of files, and a patch should follow the one that it changes.
    git(folder, "config", "merge.renameLimit", "0")
    git(folder, "config", "merge.conflictStyle", "diff3")
    todo = folder.absolute() / ".git" / "patches-to-pick"
    todo.write_text("".join(steps) or "noop\n")
    git(folder, "-c", f"sequence.editor=cp {shlex.quote(str(todo))}", "rebase", "--interactive", "--empty=drop",
        "--onto", BASE_TAG, old_base, "patches", may_pause=True)  # fmt: skip


def continue_rebase(folder: Path) -> Conflict | None:
    """Continue the rebase if its conflict is resolved. Return the conflict that it is stopped at, if any."""
    if not is_rebasing(folder):
        return None
    if not _unresolved(folder):
        git(folder, "-c", "core.editor=true", "rebase", "--continue", may_pause=True)
    return _conflict(folder)


def _conflict(folder: Path) -> Conflict | None:
    if not is_rebasing(folder):
        return None
    if not (files := _unresolved(folder)):
        raise PatchError(f"The rebase in {folder} cannot continue. `git status` there says why.")
    return Conflict(patch_name(folder, "REBASE_HEAD"), files)


def _unresolved(folder: Path) -> tuple[str, ...]:
    """Return the files that are not staged yet, or were staged with conflict markers."""
    unstaged = git(folder, "diff", "--name-only").splitlines()
    marked = git(folder, "diff", "--cached", "--name-only", "-G^(<{7}|>{7}) ").splitlines()
    return tuple(sorted({*unstaged, *marked}))
