"""A usage store in a SQLite file, which the gateways on one host can share. Queries run in threads."""

import asyncio
import contextlib
import itertools
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import TypeVar

from serving.gateway.accounts.files import locked
from serving.gateway.accounts.periods import MONTH
from serving.gateway.accounts.store import (
    ALL_KEYS,
    COUNT_NAMES,
    FORMAT,
    MAX_READ_SECONDS,
    MAX_ROWS,
    STORE_ID_NOTE,
    UNKNOWN_MODEL,
    Batch,
    LimitQuery,
    LimitState,
    ReadLimitError,
    Row,
    StoreError,
    SyncResult,
    format_error,
    with_totals,
)

T = TypeVar("T")

_SYNC_TIMEOUT_MS, _TIMEOUT_MS = 1000, 8000
_LEASE_SECONDS = 5
_COLUMNS = ", ".join(f"{name} INTEGER" for name in COUNT_NAMES)
# Format 1 is the first two tables. A release that knows only those can still use the file.
_TABLES = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS usage (
        period TEXT, key TEXT, model TEXT, {_COLUMNS}, PRIMARY KEY (period, key, model)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS writers (writer TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS merged (
        source TEXT, period TEXT, key TEXT, model TEXT, {_COLUMNS}, PRIMARY KEY (source, period, key, model)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS leases (
        key TEXT, writer TEXT, reserved INTEGER, ends REAL, PRIMARY KEY (key, writer)
    ) WITHOUT ROWID;
    INSERT OR IGNORE INTO notes VALUES ('{STORE_ID_NOTE}', lower(hex(randomblob(12))));
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


def _upsert(table: str, primary: Sequence[str], columns: Sequence[str], combine: str) -> str:
    """Returns an upsert statement. It names the conflict columns, which SQLite before 3.35 requires."""
    updates = ", ".join(f"{name} = {combine.format(name, f'excluded.{name}')}" for name in columns)
    values = ", ".join("?" * (len(primary) + len(columns)))
    return f"INSERT INTO {table} VALUES ({values}) ON CONFLICT ({', '.join(primary)}) DO UPDATE SET {updates}"


_ROW_KEY = ("period", "key", "model")
_ADD = _upsert("usage", _ROW_KEY, COUNT_NAMES, "{} + {}")
_UPSERT_MAX = {
    "usage": _upsert("usage", _ROW_KEY, COUNT_NAMES, "max({}, {})"),
    "merged": _upsert("merged", ("source", *_ROW_KEY), COUNT_NAMES, "max({}, {})"),
    "writers": _upsert("writers", ["writer"], ["number"], "max({}, {})"),
    "notes": _upsert("notes", ["name"], ["value"], "{1}"),
}
_CLAIM_BATCH = _UPSERT_MAX["writers"] + " WHERE number < excluded.number"
_SPENT = "SELECT coalesce(sum(prompt_tokens + output_tokens), 0) FROM usage WHERE period = ? AND key = ?"
_ALREADY_MERGED = (
    f"SELECT {', '.join(COUNT_NAMES)} FROM merged WHERE source = ? AND period = ? AND key = ? AND model = ?"
)
# Leases expire in monotonic time, which a host's processes share. One that expires too late is from an earlier boot.
_LIVE = f"ends BETWEEN :now AND :now + {2 * _LEASE_SECONDS}"
_LEASED = f"SELECT count(*), total(reserved) FROM leases WHERE key = :key AND writer != :writer AND {_LIVE}"
_READ = "SELECT * FROM usage WHERE period = ? AND key {} ?"


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(str(error)) from None


def _check_format(connection: sqlite3.Connection) -> int:
    [(found,)] = connection.execute("PRAGMA user_version")
    if found not in (0, FORMAT):
        raise format_error(found)
    return int(found)


@contextlib.contextmanager
def open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a consistent snapshot of a ledger, without creating or changing the file."""
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
        connection.execute("BEGIN")
        _check_format(connection)
        yield connection


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def _add(connection: sqlite3.Connection, rows: Iterable[Row]) -> None:
    connection.executemany(_ADD, [(*row[:3], *row[3]) for row in rows])


def _spent(connection: sqlite3.Connection, period: str, query: LimitQuery) -> int:
    return sum(connection.execute(_SPENT, (period, key)).fetchone()[0] for key in (query.key, *query.former_names))


def _restore(connection: sqlite3.Connection, query: LimitQuery, day: str) -> int:
    """Write back the tokens that the gateway knows were spent and the file lacks. Returns how many."""
    restored = 0
    for period, known, hour in (
        (day, query.known_day, f"{day}T00"),
        (day[:MONTH], query.known_month, f"{day[:MONTH]}-01T00"),
    ):
        if known and (missing := known - _spent(connection, period, query)) > 0:
            _add(connection, with_totals([(hour, query.key, UNKNOWN_MODEL, [0, missing, 0, 0, 0, missing])]))
            restored += missing
    return restored


def _note(connection: sqlite3.Connection, name: str, value: str | None = None, *, replace: bool = False) -> str | None:
    if value:
        connection.execute(f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO notes VALUES (?, ?)", (name, value))
    return next((found for (found,) in connection.execute("SELECT value FROM notes WHERE name = ?", (name,))), None)


class SqliteStore:
    shared = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._thread = ThreadPoolExecutor(1)
        self._connection: sqlite3.Connection | None = None
        self._inodes: dict[Path, int | None] = {}
        self._removed_copy: sqlite3.Connection | None = None
        """A copy of a file that was removed while it was open, until it is written to the new file."""
        self._reopened = self._has_budgets = self._has_peers = False
        self._writer, self._version, self._renewed = "", 0, -math.inf

    def _files(self) -> list[Path]:
        real = self._path.resolve()
        return [real, Path(f"{real}-wal"), Path(f"{real}-shm")]

    def _open(self) -> sqlite3.Connection:
        main, *logs = files = self._files()
        with locked(main.parent), contextlib.ExitStack() as on_error:
            if not main.exists():
                for log in logs:
                    log.unlink(missing_ok=True)  # They belong to a removed file, which another gateway may have open.
            connection = sqlite3.connect(main, timeout=_TIMEOUT_MS / 1000)
            on_error.callback(connection.close)
            if not _check_format(connection):
                connection.execute("PRAGMA journal_mode = WAL")
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'notes'").fetchall():
                connection.executescript(_TABLES)
            self._inodes, self._renewed = {file: _inode(file) for file in files}, -math.inf
            on_error.pop_all()
        return connection

    def _copy_removed_file(self, connection: sqlite3.Connection) -> None:
        """Copy and close a file that is no longer at its path."""
        copy = sqlite3.connect("")
        try:
            connection.backup(copy)
            self._removed_copy = copy
        except sqlite3.Error:
            copy.close()  # The limit queries still restore what budgets have spent.
        main, wal, index = self._inodes
        with locked(main.parent):
            # A leftover WAL or shared-memory file must not be applied to the files that replace the others.
            for file in (index, wal) if _inode(main) != self._inodes[main] else (index,):
                if _inode(file) == self._inodes[file]:
                    file.unlink(missing_ok=True)
            connection.close()
        self._connection, self._reopened = None, True

    def _connected(self) -> sqlite3.Connection:
        if self._connection and any(_inode(file) != inode for file, inode in self._inodes.items()):
            self._copy_removed_file(self._connection)
        self._connection = connection = self._connection or self._open()
        if self._removed_copy:
            # The maximum, unlike the sum, is also right for a restored backup and for several gateways.
            with connection:
                for table, statement in _UPSERT_MAX.items():
                    connection.executemany(statement, self._removed_copy.execute(f"SELECT * FROM {table}"))
            self._removed_copy.close()
            self._removed_copy = None
        return connection

    async def _transaction(
        self, work: Callable[[sqlite3.Connection], T], *, writes: bool = True, timeout_ms: int = _TIMEOUT_MS
    ) -> T:
        def run() -> T:
            with _as_store_error(), self._connected() as connection:
                connection.execute(f"PRAGMA busy_timeout = {timeout_ms}")
                # With other gateways on the file, requests wait for this transaction, so it skips the fsync.
                connection.execute(f"PRAGMA synchronous = {'NORMAL' if self._has_peers else 'FULL'}")
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)

        return await asyncio.wrap_future(self._thread.submit(run))

    async def sync(self, writer: str, batches: list[Batch], queries: list[LimitQuery], day: str) -> SyncResult:
        self._writer = writer
        self._has_budgets |= bool(queries)
        renew = self._has_budgets and monotonic() > self._renewed + _LEASE_SECONDS / 3

        def work(connection: sqlite3.Connection) -> SyncResult:
            now = monotonic()

            def lease(key: str, reserved: int) -> None:
                values = (key, writer, reserved, now + _LEASE_SECONDS)
                connection.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?)", values)

            def leased(key: str) -> tuple[int, int]:
                [(holders, reserved)] = connection.execute(_LEASED, {"key": key, "writer": writer, "now": now})
                return holders, int(reserved)

            if renew:
                connection.execute(f"DELETE FROM leases WHERE NOT {_LIVE}", {"now": now})
                lease(ALL_KEYS, 0)  # Tells the others that a gateway with budgets is running.
                self._renewed = now
            restored = [_restore(connection, query, day) for query in queries]
            for batch in batches:
                if connection.execute(_CLAIM_BATCH, (batch.writer, batch.number)).rowcount:
                    _add(connection, with_totals(batch.hours))
            states = []
            for query, tokens in zip(queries, restored, strict=True):
                if query.reserved:
                    lease(query.key, query.reserved)
                else:
                    connection.execute("DELETE FROM leases WHERE key = ? AND writer = ?", (query.key, writer))
                spent = _spent(connection, day, query), _spent(connection, day[:MONTH], query)
                states.append(LimitState(*spent, leased(query.key)[1], tokens))
            has_peers = self._has_budgets and leased(ALL_KEYS)[0] > 0
            [(version,)] = connection.execute("PRAGMA data_version")
            stale = has_peers != self._has_peers or (not has_peers and version != self._version)
            self._has_peers, self._version = has_peers, version
            return SyncResult(_note(connection, STORE_ID_NOTE) or "", states, has_peers, stale, self._reopened)

        writes = bool(batches or queries or renew)
        result = await self._transaction(work, writes=writes, timeout_ms=_SYNC_TIMEOUT_MS)
        self._reopened = False
        return result

    def _read(self, periods: Sequence[str], keys: Sequence[str] | None) -> list[Row]:
        deadline = monotonic() + MAX_READ_SECONDS
        rows: list[Row] = []
        with _as_store_error(), open_read_only(self._path) as connection:
            for period, key in itertools.product(periods, keys or [ALL_KEYS]):
                found = connection.execute(_READ.format("=" if keys else "!="), (period, key))
                rows += ((period, key_name, model, counts) for _, key_name, model, *counts in found)
                if len(rows) > MAX_ROWS or monotonic() > deadline:
                    raise ReadLimitError
        return rows

    async def read(self, periods: Sequence[str], keys: Sequence[str] | None) -> list[Row]:
        return await asyncio.to_thread(self._read, periods, keys)

    async def note(self, name: str, value: str | None = None, *, replace: bool = False) -> str | None:
        return await self._transaction(
            lambda connection: _note(connection, name, value, replace=replace), writes=bool(value)
        )

    async def identify(self, writers: Sequence[str]) -> str:
        def work(connection: sqlite3.Connection) -> str:
            source = next(filter(None, (_note(connection, f"source:{writer}") for writer in writers)), writers[0])
            for writer in writers:
                _note(connection, f"source:{writer}", source)
            return source

        return await self._transaction(work)

    async def merge(self, source: str, rows: Sequence[tuple[Row, str]]) -> None:
        def work(connection: sqlite3.Connection) -> None:
            for (period, key, model, counts), target in rows:
                merged = connection.execute(_ALREADY_MERGED, (source, period, key, model)).fetchone() or [0] * len(
                    COUNT_NAMES
                )
                if any(gained := [max(0, now - before) for now, before in zip(counts, merged, strict=True)]):
                    connection.execute(_ADD, (period, target, model, *gained))
                    connection.execute(_UPSERT_MAX["merged"], (source, period, key, model, *counts))

        await self._transaction(work)

    def _close(self) -> None:
        if connection := self._connection:
            with contextlib.suppress(sqlite3.Error), connection:
                connection.execute("DELETE FROM leases WHERE writer = ?", (self._writer,))
            connection.close()

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)
