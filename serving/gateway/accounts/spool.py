"""Saves on disk the counts that the store has not acknowledged, so that they survive a restart."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from serving.gateway.accounts.files import lock, write_atomically
from serving.gateway.accounts.store import COUNT_NAMES, Batch
from serving.gateway.logs import log

FORMAT_1, _FORMAT_2 = "batches-1.json", "batches-2.json"
"""In format 1, plain keys are named by position."""


def read_batches(file: Path) -> list[Batch]:
    """Returns a spool file's batches. Raises OSError or ValueError."""
    try:
        batches = msgspec.json.decode(file.read_bytes(), type=list[Batch])
    except msgspec.DecodeError as error:
        raise ValueError(error) from None
    for batch in batches:
        batch.numbered |= file.name == FORMAT_1
        if any(len(counts) != len(COUNT_NAMES) for *_, counts in batch.hours):
            raise ValueError(f"a row does not have {len(COUNT_NAMES)} counts")
    return batches


def deduplicate(batches: Iterable[Batch]) -> list[Batch]:
    """Returns each batch once, in its writer's order. The last batch may have grown, so the largest copy wins."""
    ordered = sorted(batches, key=lambda each: (each.writer, each.number, sum(sum(row[3]) for row in each.hours)))
    return list({(batch.writer, batch.number): batch for batch in ordered}.values())


class Spool:
    """One writer's spool folder, which stays locked while the process runs."""

    def __init__(self, folder: Path, writer: str, format_1_folder: Path | None) -> None:
        self._own = folder / writer
        self._format_1_folder = format_1_folder
        self._own_lock: int | None = None
        self._adopted: dict[Path, int] = {}

    @property
    def in_use(self) -> bool:
        return self._own_lock is not None or bool(self._adopted)

    def adopt(self) -> list[Batch]:
        """Lock the spools of processes that have exited, and return their batches."""
        files = list(self._own.parent.glob(f"*/{_FORMAT_2}"))
        if self._format_1_folder:
            files += self._format_1_folder.glob(f"*/{FORMAT_1}")
        batches = []
        for file in files:
            try:
                with contextlib.ExitStack() as on_error:
                    on_error.callback(os.close, descriptor := lock(file.parent, wait=False))
                    batches += read_batches(file)
                    self._adopted[file] = descriptor
                    on_error.pop_all()
            except (BlockingIOError, FileNotFoundError):
                continue  # Another gateway has it.
            except (OSError, ValueError) as error:
                log("store", "warning", problem=f"Cannot read the unsent counts in {file}: {error}")
        return deduplicate(batches)

    def save(self, batches: list[Batch]) -> None:
        """Write the batches and release the adopted spools, whose unsent batches must be included."""
        if self._own_lock is None or not self._own.exists():
            self.unlock()
            self._own.mkdir(parents=True, exist_ok=True)
            self._own_lock = lock(self._own, wait=False)
        write_atomically(self._own / _FORMAT_2, msgspec.json.encode(batches))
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
