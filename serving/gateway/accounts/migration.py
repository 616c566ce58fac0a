"""Merges other ledgers into a store, without modifying them.

The store records how much of each row it has merged from each ledger, and adds only the difference. So a merge can be
interrupted, repeated, or run by two gateways at once, and it keeps up with a ledger that is still being written. A
ledger is identified by its writers' random ids, so one that was moved or copied is not merged twice.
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
from serving.gateway.accounts.legacy_names import LEGACY_NAMES_NOTE, LegacyKeyNames
from serving.gateway.accounts.periods import MONTH
from serving.gateway.accounts.spool import FORMAT_1, deduplicate, read_batches
from serving.gateway.accounts.sqlite_store import open_read_only
from serving.gateway.accounts.store import STORE_ID_NOTE, Batch, Row, Store, StoreError, add, with_totals
from serving.gateway.logs import log

T = TypeVar("T")

_MERGE_BATCH_ROWS = 1000
_POLL_SECONDS = 1
_STARTUP_WAIT_SECONDS = 3


class UnreadableLedgerError(PatchbayError):
    """A ledger to be merged cannot be read."""


@dataclass
class _Source:
    writers: dict[str, int]
    """Each writer's last batch number."""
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
    yield from ((*row_key, counts) for row_key, counts in more.items() if not periods or row_key[0] in periods)


def _open_source(path: Path | None, spooled: list[Batch], periods: Sequence[str]) -> Generator[_Source, None, None]:
    """Yield a ledger with its spooled batches applied, so that the result is the same once it receives them."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(open_read_only(path)) if path else None
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")} if connection else set()
        writers, notes = (
            dict(connection.execute(f"SELECT * FROM {table}")) if connection and table in tables else {}
            for table in ("writers", "notes")
        )
        unsent = [batch for batch in deduplicate(spooled) if batch.number > writers.get(batch.writer, 0)]
        writers |= {batch.writer: batch.number for batch in unsent}
        yield _Source(writers, notes, _rows(connection if tables else None, unsent, periods))


async def merge_ledger(store: Store, path: Path | None, spooled: list[Batch], periods: Sequence[str] = ()) -> bool:
    """Merge the whole ledger, or only `periods`. Returns whether it had anything new.

    Raises UnreadableLedgerError if the ledger fails, and StoreError if the store does.
    """
    thread, opened = ThreadPoolExecutor(1), _open_source(path, spooled, periods)

    async def read(work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(thread.submit(work))
        except (sqlite3.Error, StoreError, OSError, TypeError, ValueError) as error:
            raise UnreadableLedgerError(f"Cannot read the ledger {path}: {error}.") from None

    try:
        source = await read(lambda: next(opened))
        own_id = source.notes.get(STORE_ID_NOTE)
        if not (source.writers or own_id) or (own_id and own_id == await store.note(STORE_ID_NOTE)):
            return False
        name = await store.identify([*sorted(source.writers), *filter(None, [own_id])])
        # A ledger changes only through a writer's batch, or through a merge into it, which adds a note.
        version = short_hash(repr((sorted(source.writers.items()), sorted(source.notes.items()))))
        if await store.note(f"merged:{name}") == version:
            return False
        theirs, ours = (
            LegacyKeyNames.decode(source.notes.get(LEGACY_NAMES_NOTE)),
            LegacyKeyNames.decode(await store.note(LEGACY_NAMES_NOTE)),
        )

        def target(key: str) -> str:
            return ours.stored_name(theirs.owner(key)) if LEGACY_NAMES_NOTE in source.notes else key

        while rows := await read(lambda: list(itertools.islice(source.rows, _MERGE_BATCH_ROWS))):
            await store.merge(name, [(row, target(row[1])) for row in rows])
        if not periods:
            await store.note(f"merged:{name}", version, replace=True)
        return True
    finally:
        thread.submit(opened.close)
        thread.shutdown(wait=False)


def _file_versions(*files: Path) -> list[object]:
    versions: list[object] = []
    for file in files:
        with contextlib.suppress(OSError):
            if (status := file.stat()).st_size:
                versions.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return versions


def _writers(path: Path) -> set[str]:
    with contextlib.suppress(sqlite3.Error, StoreError, OSError), open_read_only(path) as connection:
        return {writer for (writer,) in connection.execute("SELECT writer FROM writers")}
    return set()


class Migration:
    """Merges the ledgers and spools that earlier releases kept under PATCHBAY_HOME, one per gateway config file."""

    def __init__(self, home: Path, store: Store, warn: Callable[[str], None]) -> None:
        self._home, self._store, self._warn = home, store, warn
        self._merged_versions: list[object] = []
        self._task: asyncio.Task[None] | None = None
        self.complete = asyncio.Event()
        """Set when every ledger has been merged at least once."""

    def _find_sources(self) -> tuple[list[Path], list[Path], list[object]]:
        own = Path(self._store.name).resolve()
        ledgers: list[Path] = []
        spools: list[Path] = []
        with contextlib.suppress(OSError):
            ledgers = sorted(path for path in self._home.glob("usage/*.db") if path.resolve() != own)
            spools = sorted(self._home.glob(f"unsent/*/*/{FORMAT_1}"))
        return ledgers, spools, _file_versions(*ledgers, *(Path(f"{path}-wal") for path in ledgers), *spools)

    def _pair_with_spools(self, ledgers: list[Path], spools: list[Path]) -> list[tuple[Path | None, list[Batch]]]:
        """Returns each ledger with its spooled batches, followed by the spools that have no ledger."""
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
        """Merge all sources, if any has changed. Returns whether anything was merged."""
        ledgers, spools, versions = await asyncio.to_thread(self._find_sources)
        merged = []
        for path, spooled in (
            await asyncio.to_thread(self._pair_with_spools, ledgers, spools)
            if versions != self._merged_versions
            else ()
        ):
            try:
                if await merge_ledger(self._store, path, spooled, periods):
                    merged.append(str(path or self._home / "unsent"))
            except UnreadableLedgerError as error:
                self._warn(f"{error} Its usage may be missing.")
                await merge_ledger(self._store, None, spooled, periods)
        if not periods:
            if merged and not self.complete.is_set():
                log("ledgers_merged", sources=merged, into=self._store.name)
            self._merged_versions = versions
            self.complete.set()
        return bool(merged)

    async def start(self, day: str, on_merged: Callable[[], None]) -> None:
        """Start merging, and return once the current day and month are in the store. Older history follows later."""
        self._task = self._task or asyncio.create_task(self._poll(on_merged))
        try:
            await asyncio.wait_for(self.complete.wait(), _STARTUP_WAIT_SECONDS)
        except TimeoutError:
            await self.run([day, day[:MONTH]])

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _poll(self, on_merged: Callable[[], None]) -> None:
        """Merge repeatedly, since a gateway of an earlier release may still be writing."""
        while True:
            started = monotonic()
            with contextlib.suppress(StoreError):  # The sync loop reports it.
                if await self.run():
                    on_merged()
            await asyncio.sleep(min(max(_POLL_SECONDS, 10 * (monotonic() - started)), 60))
