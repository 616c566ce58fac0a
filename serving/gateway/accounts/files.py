"""Paths in the data folder, folder locks and atomic writes."""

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


def store_label(location: str | Path, name: str) -> str:
    """Returns the name of a store's spool and snapshot. All paths to one file give the same name."""
    if not isinstance(location, Path):
        return short_hash(name)
    return "default" if (real := os.path.realpath(location)) == os.path.realpath(default_ledger()) else short_hash(real)


def lock(folder: Path, *, wait: bool) -> int:
    """Take an exclusive lock on the folder. Returns the descriptor that holds it."""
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


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file. The caller must hold the folder's lock, since the temporary file's name is fixed."""
    with (temporary := path.with_name("draft")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
