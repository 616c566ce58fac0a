"""The places in the data folder, and how files there are locked and replaced."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from serving.catalog.paths import data_home


def default_ledger() -> Path:
    return data_home() / "usage" / "ledger.db"


def short_hash(text: str) -> str:
    return sha256(os.fsencode(text)).hexdigest()[:16]


def store_label(place: str | Path, name: str) -> str:
    """Names a store's files in the data folder, however its path is spelled."""
    if not isinstance(place, Path):
        return short_hash(name)
    return "default" if (real := os.path.realpath(place)) == os.path.realpath(default_ledger()) else short_hash(real)


def lock(folder: Path, *, wait: bool) -> int:
    """Returns the descriptor that holds the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = lock(folder, wait=True)
    try:
        yield
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes) -> None:
    """The caller holds the folder's lock."""
    with (draft := path.with_name("draft")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
