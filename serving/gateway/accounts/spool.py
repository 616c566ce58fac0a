"""Keeps on disk the counts that a store has not taken, so that they outlive the process."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from serving.gateway.accounts.files import lock, replace
from serving.gateway.accounts.store import COUNTS, Batch
from serving.gateway.logs import log

FORMAT_1, _FORMAT_2 = "batches-1.json", "batches-2.json"
"""In format 1, plain keys are named by position."""


def read_batches(file: Path) -> list[Batch]:
    """Raises OSError or ValueError."""
    try:
        batches = msgspec.json.decode(file.read_bytes(), type=list[Batch])
    except msgspec.DecodeError as error:
        raise ValueError(error) from None
    for batch in batches:
        batch.numbered |= file.name == FORMAT_1
        if any(len(counts) != len(COUNTS) for *_, counts in batch.hours):
            raise ValueError(f"a row does not have {len(COUNTS)} counts")
    return batches


def distinct(batches: Iterable[Batch]) -> list[Batch]:
    """Each once, in its writer's order. A writer's last batch may have grown between two copies."""
    ordered = sorted(batches, key=lambda each: (each.writer, each.number, sum(sum(row[3]) for row in each.hours)))
    return list({(batch.writer, batch.number): batch for batch in ordered}.values())


class Spool:
    """Each writer has a folder, which is locked while it lives."""

    def __init__(self, folder: Path, writer: str, format_1_folder: Path | None) -> None:
        self._own = folder / writer
        self._format_1_folder = format_1_folder
        self._own_lock: int | None = None
        self._adopted: dict[Path, int] = {}

    @property
    def in_use(self) -> bool:
        return self._own_lock is not None or bool(self._adopted)

    def adopt(self) -> list[Batch]:
        """What processes that have ended left behind."""
        files = list(self._own.parent.glob(f"*/{_FORMAT_2}"))
        if self._format_1_folder:
            files += self._format_1_folder.glob(f"*/{FORMAT_1}")
        batches = []
        for file in files:
            try:
                with contextlib.ExitStack() as unless_read:
                    unless_read.callback(os.close, descriptor := lock(file.parent, wait=False))
                    batches += read_batches(file)
                    self._adopted[file] = descriptor
                    unless_read.pop_all()
            except (BlockingIOError, FileNotFoundError):
                continue  # Another gateway has it.
            except (OSError, ValueError) as error:
                log("store", "warning", problem=f"Cannot read the unsent counts in {file}: {error}")
        return distinct(batches)

    def save(self, batches: list[Batch]) -> None:
        """They include all that were adopted and are not yet in the store."""
        if self._own_lock is None or not self._own.exists():
            self.unlock()
            self._own.mkdir(parents=True, exist_ok=True)
            self._own_lock = lock(self._own, wait=False)
        replace(self._own / _FORMAT_2, msgspec.json.encode(batches))
        self._release_adopted()

    def clear(self) -> None:
        self._release_adopted()
        shutil.rmtree(self._own, ignore_errors=True)
        self.unlock()

    def unlock(self) -> None:
        if self._own_lock is not None:
            os.close(self._own_lock)
        self._own_lock = None

    def _release_adopted(self) -> None:
        while self._adopted:
            file, descriptor = self._adopted.popitem()
            if file.name == FORMAT_1:
                with contextlib.suppress(OSError):
                    file.rename(f"{file}.taken")
            else:
                shutil.rmtree(file.parent, ignore_errors=True)
            os.close(descriptor)
