"""Merges other ledgers into a store, and leaves them as they are.

The store remembers how much of each row it has taken from each ledger, and adds only the rest. So a merge can be
interrupted, repeated, or run by two gateways at once, and it follows a ledger that is still being written. A ledger is
known by its writers, whose ids are random, so one that was moved or copied is not taken twice.
"""

import asyncio
import contextlib
import itertools
import sqlite3
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TypeVar

from serving.errors import PatchbayError
from serving.gateway.accounts.files import short_hash
from serving.gateway.accounts.legacy_names import NOTE, Renames
from serving.gateway.accounts.periods import MONTH
from serving.gateway.accounts.spool import FORMAT_1, distinct, read_batches
from serving.gateway.accounts.sqlite_store import reading
from serving.gateway.accounts.store import ID, Batch, Row, Store, StoreError, add, with_totals
from serving.gateway.logs import log

T = TypeVar("T")

_ROWS_AT_ONCE = 1000
_POLL_SECONDS = 1
_START_SECONDS = 3


class Unreadable(PatchbayError):
    """A ledger that was to be merged."""


@dataclass
class _Source:
    writers: dict[str, int]
    """The number of each one's last batch."""
    notes: dict[str, str]
    rows: Iterator[Row]


def _rows(connection: sqlite3.Connection | None, unsent: list[Batch], periods: Sequence[str]) -> Iterator[Row]:
    more = {row[:3]: row[3] for row in with_totals(row for batch in unsent for row in batch.hours)}
    where = f"WHERE period IN ({', '.join('?' * len(periods))})" if periods else ""
    for period, key, model, *counts in (
        connection.execute(f"SELECT * FROM usage {where}", periods) if connection else ()
    ):
        add(counts, more.pop((period, key, model), []))
        yield period, key, model, [int(count) for count in counts]
    yield from ((*place, counts) for place, counts in more.items() if not periods or place[0] in periods)


def _opened(path: Path | None, spooled: list[Batch], periods: Sequence[str]) -> Generator[_Source, None, None]:
    """A ledger as it would be if it had taken its spool, so that nothing changes when it does."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(reading(path)) if path else None
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")} if connection else set()
        writers, notes = (
            dict(connection.execute(f"SELECT * FROM {table}")) if connection and table in tables else {}
            for table in ("writers", "notes")
        )
        unsent = [batch for batch in distinct(spooled) if batch.number > writers.get(batch.writer, 0)]
        writers |= {batch.writer: batch.number for batch in unsent}
        yield _Source(writers, notes, _rows(connection if tables else None, unsent, periods))


async def merge_ledger(store: Store, path: Path | None, spooled: list[Batch], periods: Sequence[str] = ()) -> bool:
    """All of it, or only these periods. Returns whether it had anything new.

    Raises Unreadable for the ledger, and StoreError for the store.
    """
    thread, opened = ThreadPoolExecutor(1), _opened(path, spooled, periods)

    async def read(work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(thread.submit(work))
        except (sqlite3.Error, StoreError, OSError, TypeError, ValueError) as error:
            raise Unreadable(f"Cannot read the ledger {path}: {error}.") from None

    try:
        source = await read(lambda: next(opened))
        own_id = source.notes.get(ID)
        if not (source.writers or own_id) or (own_id and own_id == await store.note(ID)):
            return False
        name = await store.identify([*sorted(source.writers), *filter(None, [own_id])])
        # A ledger changes with a writer's batch, or with a merge of its own, which leaves a note.
        version = short_hash(repr((sorted(source.writers.items()), sorted(source.notes.items()))))
        if await store.note(f"merged:{name}") == version:
            return False
        theirs, ours = Renames.decode(source.notes.get(NOTE)), Renames.decode(await store.note(NOTE))

        def target(key: str) -> str:
            return ours.stored(theirs.owner(key)) if NOTE in source.notes else key

        while rows := await read(lambda: list(itertools.islice(source.rows, _ROWS_AT_ONCE))):
            await store.merge(name, [(row, target(row[1])) for row in rows])
        if not periods:
            await store.note(f"merged:{name}", version, replace=True)
        return True
    finally:
        thread.submit(opened.close)
        thread.shutdown(wait=False)


def _stamp(*files: Path) -> list[object]:
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError):
            if (status := file.stat()).st_size:
                stamps.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps


def _writers(path: Path) -> set[str]:
    with contextlib.suppress(sqlite3.Error, StoreError, OSError), reading(path) as connection:
        return {writer for (writer,) in connection.execute("SELECT writer FROM writers")}
    return set()


class Migration:
    """Of the ledgers and spools that earlier versions kept under PATCHBAY_HOME, one for each gateway file."""

    def __init__(self, home: Path, store: Store, warn: Callable[[str], None]) -> None:
        self._home, self._store, self._warn = home, store, warn
        self._merged: list[object] = []
        self._task: asyncio.Task[None] | None = None
        self.complete = asyncio.Event()
        """Each ledger has been merged once."""

    def _list(self) -> tuple[list[Path], list[Path], list[object]]:
        own = Path(self._store.name).resolve()
        ledgers: list[Path] = []
        spools: list[Path] = []
        with contextlib.suppress(OSError):
            ledgers = sorted(path for path in self._home.glob("usage/*.db") if path.resolve() != own)
            spools = sorted(self._home.glob(f"unsent/*/*/{FORMAT_1}"))
        return ledgers, spools, _stamp(*ledgers, *(Path(f"{path}-wal") for path in ledgers), *spools)

    def _pair(self, ledgers: list[Path], spools: list[Path]) -> list[tuple[Path | None, list[Batch]]]:
        """Each ledger with its spool, and then the spools that have none."""
        folders: dict[str, list[Batch]] = {}
        for file in spools:
            try:
                folders.setdefault(file.parent.parent.name, []).extend(read_batches(file))
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                self._warn(f"Cannot read the unsent counts in {file}: {error}.")
        pairs: list[tuple[Path | None, list[Batch]]] = []
        for path in ledgers:
            # A spool's folder is named for its ledger's path, which differs if the home has moved.
            writers = _writers(path) if folders else set()
            own = [
                name
                for name, batches in folders.items()
                if name == short_hash(str(path)) or any(batch.writer in writers for batch in batches)
            ]
            pairs.append((path, [batch for name in own for batch in folders.pop(name)]))
        return pairs + [(None, batches) for batches in folders.values()]

    async def run(self, periods: Sequence[str] = ()) -> bool:
        """Returns whether anything was merged."""
        ledgers, spools, stamp = await asyncio.to_thread(self._list)
        merged = []
        for path, spooled in await asyncio.to_thread(self._pair, ledgers, spools) if stamp != self._merged else ():
            try:
                if await merge_ledger(self._store, path, spooled, periods):
                    merged.append(str(path or self._home / "unsent"))
            except Unreadable as error:
                self._warn(f"{error} Its usage may be missing.")
                await merge_ledger(self._store, None, spooled, periods)
        if not periods:
            if merged and not self.complete.is_set():
                log("ledgers_merged", sources=merged, into=self._store.name)
            self._merged = stamp
            self.complete.set()
        return bool(merged)

    async def start(self, day: str, changed: Callable[[], None]) -> None:
        """Returns once the store has all that budgets have spent. The history of a large ledger follows later."""
        self._task = self._task or asyncio.create_task(self._follow(changed))
        try:
            await asyncio.wait_for(self.complete.wait(), _START_SECONDS)
        except TimeoutError:
            await self.run([day, day[:MONTH]])

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _follow(self, changed: Callable[[], None]) -> None:
        """A gateway of an earlier version may still be writing."""
        while True:
            began = monotonic()
            with contextlib.suppress(StoreError):  # The exchanges report it.
                if await self.run():
                    changed()
            await asyncio.sleep(min(max(_POLL_SECONDS, 10 * (monotonic() - began)), 60))
