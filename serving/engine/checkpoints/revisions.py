"""Pins a repository's branch or tag to one commit, which stays until `patchbay pull --update`.

The pin is a file beside the repository's snapshots. The hub cache's own `refs` cannot serve, since every other
program that reads the repository moves them.
"""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from huggingface_hub import errors
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from serving.engine.checkpoints.hub import Hub, explaining_failures
from serving.errors import EngineError

PINS_FOLDER = "PATCHBAY_PINS"

_COMMIT = r"\A[0-9a-f]{40}\Z"
_TIMEOUT_SECONDS = 30


class RevisionPin(msgspec.Struct, frozen=True):
    format: Literal[1]
    repository: str
    revision: str
    commit: Annotated[str, msgspec.Meta(pattern=_COMMIT)]


def is_commit(revision: str | None) -> bool:
    return bool(re.match(_COMMIT, revision or ""))


def decode_pin(text: str | bytes, location: object) -> RevisionPin:
    try:
        return msgspec.json.decode(text, type=RevisionPin)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise EngineError(f"The pin in {location} cannot be read: {error}. Delete it to pin again.") from None


def _pin_file(repository: str, revision: str) -> Path:
    folder = Hub().folder(repository)
    if elsewhere := os.environ.get(PINS_FOLDER):
        folder = Path(elsewhere, folder.name)
    return folder / "patchbay" / f"{quote(revision, safe='')}.json"


def _read_pin(file: Path) -> str | None:
    try:
        return decode_pin(file.read_bytes(), file).commit
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise EngineError(f"Cannot read {file}: {error.strerror}.") from None


def _has_weights(snapshot: Path) -> bool:
    return any(file.suffix in (".safetensors", ".bin", ".pt") for file in snapshot.glob("*"))


def _cached_commit(repository: str, revision: str, hub: Hub) -> str | None:
    """Return the commit that is already in the cache, for a repository that has no pin yet."""
    folder = hub.folder(repository)
    refs = {file: file.read_text().strip() for file in (folder / "refs").rglob("*") if file.is_file()}
    commit = refs.get(folder / "refs" / revision)
    if not commit or _has_weights(hub.snapshot(repository, commit)):
        return commit
    # A program that read only the tokenizer has moved the ref away from the weights.
    left = [each for each in (folder / "snapshots").glob("*") if each.name not in refs.values() and _has_weights(each)]
    return max(left, key=lambda each: each.stat().st_mtime).name if left else commit


def known_commit(repository: str, revision: str | None, hub: Hub | None = None) -> str | None:
    """Return the commit that an engine would serve, or None if only the hub can tell."""
    if is_commit(revision := revision or "main"):
        return revision
    try:
        file = _pin_file(repository, revision)
    except errors.HFValidationError:
        return None  # The caller's request to the hub reports the invalid id.
    if commit := _read_pin(file):
        return commit
    with suppress(OSError, ValueError):
        commit = _cached_commit(repository, revision, hub or Hub())
    return commit if is_commit(commit) else None


def newest_commit(repository: str, revision: str | None, hub: Hub) -> str:
    if revision and is_commit(revision):
        return revision
    with explaining_failures(repository, revision):
        if hub.offline:
            raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
        commit = hub.api.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS).sha
        if not commit or not is_commit(commit):
            raise ValueError("the hub names no commit")
    return commit


def current_commit(repository: str, revision: str | None, hub: Hub) -> str:
    return known_commit(repository, revision, hub) or newest_commit(repository, revision, hub)


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as unfinished:
        Path(unfinished, file.name).write_bytes(content)
        Path(unfinished, file.name).replace(file)


def save_pin(repository: str, revision: str | None, commit: str, hub: Hub, *, update: bool = False) -> str:
    """Pin `commit` and return the pinned one, which differs if a concurrent replica saved its pin first."""
    if is_commit(revision := revision or "main"):
        return revision
    file = _pin_file(repository, revision)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(file.with_suffix(".lock")):
            if not update and (earlier := _read_pin(file)):
                return earlier
            _write(file, msgspec.json.encode(RevisionPin(1, repository, revision, commit)))
    except OSError as error:
        # A read-only cache needs no pin, because only its owner can change it.
        if update or known_commit(repository, revision, hub) != commit:
            raise EngineError(
                f"Cannot write {file}: {error.strerror}. {PINS_FOLDER} can name another folder."
            ) from None
    # A download by commit writes no ref. Without one, other programs miss it offline and `hf cache prune` deletes it.
    ref = hub.folder(repository) / "refs" / revision
    if update or not ref.exists():
        with suppress(OSError):
            _write(ref, commit.encode())
    return commit


def pin_commit(repository: str, revision: str | None, hub: Hub) -> str:
    return save_pin(repository, revision, current_commit(repository, revision, hub), hub)
