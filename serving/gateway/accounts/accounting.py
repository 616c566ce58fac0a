"""Syncs usage and per-key limits with the store, and enforces the limits locally while the store is down."""

import asyncio
import contextlib
import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from time import monotonic, time
from typing import Any

from serving.catalog.paths import data_home, home
from serving.errors import UsageError
from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.accounts.files import default_ledger, short_hash, store_label
from serving.gateway.accounts.ledger import Ledger, tokens_by_key
from serving.gateway.accounts.legacy_names import LegacyKeyNames
from serving.gateway.accounts.migration import Migration
from serving.gateway.accounts.periods import DAY, period_at
from serving.gateway.accounts.query_limits import QueryLimits
from serving.gateway.accounts.snapshot import Snapshot, SnapshotFile
from serving.gateway.accounts.spool import Spool
from serving.gateway.accounts.sqlite_store import SqliteStore
from serving.gateway.accounts.store import LimitQuery, Store, SyncResult
from serving.gateway.api.usage import Usage
from serving.gateway.logs import log
from serving.gateway.wire.deadline import wait_for_event

FLUSH_VARIABLE = "PATCHBAY_FLUSH_SECONDS"
_SYNC_INTERVAL_SECONDS = 0.5
_SYNC_TIMEOUT_SECONDS = 10
_TRACKED_TIMEOUT_SECONDS = _FLUSH_TIMEOUT_SECONDS = 2
_WARNING_TTL_SECONDS = 86400


def open_store(location: str | Path | None) -> Store:
    """Returns a Valkey store for a URL, and a SQLite store for a path or, with None, for the default ledger."""
    if not isinstance(location, str):
        return SqliteStore(location or default_ledger())
    # Its client is slow to import, and most gateways never need it.
    from serving.gateway.accounts.valkey_store import ValkeyStore

    return ValkeyStore(location)


def _final_flush_seconds() -> int:
    text = os.environ.get(FLUSH_VARIABLE, "").strip() or "0"
    if not (text.isdecimal() and len(text) <= 6):
        raise UsageError(f"{FLUSH_VARIABLE} must be a whole number of seconds, under a million.")
    return int(text)


class Accounting:
    """One gateway's usage counts, and the background loop that syncs them with the store."""

    def __init__(self, location: str | Path | None, keyring: Keyring, positional_names: Mapping[str, str]) -> None:
        self.ledger = Ledger()
        self.store = open_store(location)
        self.legacy_names = LegacyKeyNames(positional_names)
        self.query_limits = QueryLimits()
        self.sync_required = False
        """Other gateways share the limits, so a limited key's requests call `sync_limits` as they start and end."""
        self.problem: str | None = None
        self._warnings: dict[str, float] = {}
        self._keyring = keyring
        label = store_label(location or default_ledger(), self.store.name)
        self._migration = Migration(home(), self.store, self._warn) if label == "default" else None
        format_1_spool = None if self._migration else home() / "unsent" / short_hash(self.store.name)
        self._spool = Spool(data_home() / "unsent" / label, self.ledger.writer, format_1_spool)
        self._snapshot_file = SnapshotFile(data_home(), label)
        self._snapshot, self._saved = Snapshot(), Snapshot()
        self._changed: set[Caller] = set()
        self._entering: Counter[Caller] = Counter()
        self._waiters: list[asyncio.Future[None]] = []
        self._tracked: set[asyncio.Future[Any]] = set()
        self._sync_due, self._started, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._opened = self._closing = False
        self._day = ""
        self._final_flush_seconds = _final_flush_seconds()

    @property
    def warning(self) -> str | None:
        """Problems of the last 24 hours that did not take the store down, such as lost usage."""
        texts = [text for text, ends in list(self._warnings.items()) if ends > monotonic()]
        if self._migration and self._opened and not self._migration.complete.is_set():
            texts.append("The history of earlier ledgers is still being merged.")
        return " ".join(texts) or None

    def _warn(self, text: str) -> None:
        if self._warnings.get(text, -math.inf) < monotonic() + _WARNING_TTL_SECONDS - 60:
            log("store", "warning", store=self.store.name, state="incomplete", problem=text)
            self._warnings[text] = monotonic() + _WARNING_TTL_SECONDS

    def count(self, caller: Caller, model: str, requests: int, usage: Usage, *, estimated: bool = False) -> None:
        """Add usage to the ledger and charge it to the caller's limits."""
        self.ledger.count(caller.name, model, requests, usage, estimated=estimated)
        if caller.limited:
            caller.spend(usage.prompt + usage.completion)
            self._changed.add(caller)

    def track(self, task: asyncio.Future[Any]) -> None:
        """Register a task that is about to call `count`. Reports and shutdown wait briefly for it."""
        self._tracked.add(task)
        task.add_done_callback(self._tracked.discard)

    async def _await_tracked(self) -> None:
        if self._tracked:
            await asyncio.wait(self._tracked, timeout=_TRACKED_TIMEOUT_SECONDS)

    def _next_sync(self) -> asyncio.Future[None]:
        self._waiters.append(done := asyncio.get_running_loop().create_future())
        self._sync_due.set()
        return done

    def schedule_sync(self, caller: Caller) -> None:
        """Include the caller in an immediate sync, without waiting for it."""
        self._changed.add(caller)
        self._sync_due.set()

    async def sync_limits(self, caller: Caller, *, entering: bool) -> None:
        """Wait until the caller's limits include all gateways' usage, or the store is found to be down.

        `entering` is true for a request that is about to be admitted.
        """
        if (self.store.shared or caller.budgets) and not self._closed.is_set():
            self._changed.add(caller)
            self._entering[caller] += entering
            await self._next_sync()

    async def flush(self, caller: Caller | None = None) -> None:
        """Wait briefly for the store to receive the counts so far, and to update the caller's budgets."""
        await self._started.wait()
        await self._await_tracked()
        if caller and caller.budgets:
            self._changed.add(caller)
        if not self.problem:
            await asyncio.wait([self._next_sync()], timeout=_FLUSH_TIMEOUT_SECONDS)

    def resync_keys(self) -> None:
        """Include every key that has limits in an immediate sync."""
        self._changed.update(caller for caller in self._keyring.callers.values() if caller.limited)
        self._sync_due.set()

    async def run(self) -> None:
        """Sync with the store until `close` is called."""
        log("store", store=self.store.name, state="opening")
        self._snapshot = await asyncio.to_thread(self._snapshot_file.load)
        if self._snapshot.owners is not None:
            self.legacy_names = LegacyKeyNames(self._snapshot.owners)
        self._snapshot.owners = self.legacy_names.owners
        self.ledger.sealed += await asyncio.to_thread(self._spool.adopt)
        self._restore_budgets_from_disk()
        saver = asyncio.create_task(self._save_snapshots())
        while not self._closing:
            await self._run_sync_cycle()
            self._started.set()
            await wait_for_event(self._sync_due, _SYNC_INTERVAL_SECONDS)
        await self._finish()
        self._spool.unlock()
        await saver
        await self.store.close()

    async def _finish(self) -> None:
        await self._await_tracked()
        await self._run_sync_cycle()
        deadline = monotonic() + self._final_flush_seconds
        while self.problem and self.ledger.unsent() and monotonic() < deadline:
            await asyncio.sleep(_SYNC_INTERVAL_SECONDS)
            await self._run_sync_cycle()
        if not self.problem:
            await self._run_sync_cycle()  # A batch from before an outage is sent before any newer one.
        self.sync_required = False
        self._closed.set()
        _wake(self._waiters)
        if self._migration:
            self._migration.stop()
        # A final flush time is set where the data folder may not outlive the process, so the spool may be lost too.
        if (unsent := self.ledger.unsent()) and (not await self._save_unsent() or self._final_flush_seconds):
            log("usage_lost", "error", hours=[row for batch in unsent for row in batch.hours])

    def close(self) -> None:
        self._closing = True
        self._sync_due.set()

    async def _save_snapshots(self) -> None:
        """Write the snapshot when it changes. This is a separate task, so that no request waits for the disk."""
        last = False
        while not last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _SYNC_INTERVAL_SECONDS)
            last = self._closed.is_set()
            if self._snapshot != self._saved:
                copy = self._snapshot.copy()
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._snapshot_file.save, copy.copy())
                    self._saved = copy

    async def _run_sync_cycle(self) -> None:
        """Sync once and wake the waiting requests. If the store is down, spool the unsent counts to disk."""
        waiters: list[asyncio.Future[None]] = []
        was_down = self.problem
        try:
            if not self._opened:
                await self._open()
            waiters, self._waiters = self._waiters, []
            async with asyncio.timeout(_SYNC_TIMEOUT_SECONDS):
                self.sync_required = await self._sync()
            self.problem = None
        except Exception as error:  # noqa: BLE001 - waiting requests must be woken whatever the client raises
            self.problem, self.sync_required = f"{self.store.name}: {str(error) or 'it does not respond'}", False
            waiters, self._waiters = waiters + self._waiters, []
            self._entering.clear()
            self._use_local_limits()
        _wake(waiters)
        # Let the woken requests run `Caller.admit` before the next sync reports how many are active.
        await asyncio.sleep(0)
        if self.problem:
            if not was_down:
                log("store", "warning", store=self.store.name, state="down", problem=self.problem)
            await self._save_unsent()
        elif was_down:
            log("store", store=self.store.name, state="up")
            self._sync_due.set()
        elif self._spool.in_use:
            # Not on the sync that ends an outage: the spool also holds the next batch, which is still unsent.
            await asyncio.to_thread(self._spool.clear)

    async def _open(self) -> None:
        async with asyncio.timeout(_SYNC_TIMEOUT_SECONDS):
            self.legacy_names = await self.legacy_names.register(self.store)
        self._snapshot.owners = self.legacy_names.owners
        if self._migration:
            await self._migration.start(period_at(time(), DAY), self.resync_keys)
        with contextlib.suppress(OSError):
            if not self._migration and not self._snapshot.store_id and (default := default_ledger()).exists():
                advice = f"To add the default ledger's usage to this store, run: patchbay merge-usage {default}"
                log("new_store", store=self.store.name, advice=advice)
        self._opened = True

    def _limit_query(self, caller: Caller, entering: int, unsent: int, known: tuple[dict[str, int], ...]) -> LimitQuery:
        limit_query = caller.limit_query(entering, unsent)
        limit_query.key, limit_query.former_names = (
            self.legacy_names.stored_name(caller.name),
            self.legacy_names.former_names(caller.name),
        )
        limit_query.known_day, limit_query.known_month = (spent.get(caller.name, 0) for spent in known)
        return limit_query

    async def _sync(self) -> bool:
        """Send the pending counts and update the changed callers. Returns the new value of `sync_required`."""
        day = period_at(time(), DAY)
        if self.ledger.check_clock() or day != self._day:
            self._day = day
            self.resync_keys()
        changed, self._changed = self._changed, set()
        entering, self._entering = self._entering, Counter()
        callers = [caller for caller in changed if self.store.shared or caller.budgets]
        batches = [self.legacy_names.for_store(batch) for batch in self.ledger.seal()]
        unsent, known = self.ledger.open_tokens(), self._snapshot.for_day(day)
        queries = [
            self._limit_query(caller, entering[caller], unsent.get(caller.name, Counter())[day], known)
            for caller in callers
        ]
        result = await self.store.sync(self.ledger.writer, batches, queries, day)
        self.ledger.sealed = []
        unsent = self.ledger.open_tokens()
        for caller, limit_query, state in zip(callers, queries, result.states, strict=True):
            caller.apply_state(state, day, unsent.get(caller.name, {}))
            if caller.budgets:
                known[0][caller.name], known[1][caller.name] = state.day_tokens, state.month_tokens
            if limit_query.reserved or (self.store.shared and (limit_query.active or limit_query.entering)):
                self._changed.add(caller)  # Renew its lease on every sync until it holds nothing.
        self._check_for_loss(result)
        return result.sync_required

    def _check_for_loss(self, result: SyncResult) -> None:
        """Warn and resync if the store was emptied or replaced."""
        replaced = self._snapshot.store_id not in ("", result.store_id)
        self._snapshot.store_id = result.store_id
        restored = any(state.restored_tokens for state in result.states)
        if replaced or restored:
            self._warn(
                f"{self.store.name} has lost usage. What this gateway knew to be spent of current budgets is written "
                "back, as estimated tokens."
            )
        elif result.reopened:
            self._warn(f"{self.store.name} was removed or replaced while in use. Its usage is written back.")
        if replaced or result.reopened:
            self._opened, self._saved = False, Snapshot()
        if replaced or restored or result.reopened or result.stale:
            self.resync_keys()

    def _restore_budgets_from_disk(self) -> None:
        """Until the store responds, a budget's spending is the snapshot's total plus the unsent counts."""
        day = period_at(time(), DAY)
        self._snapshot.for_day(day)
        unsent = tokens_by_key(
            (hour, self.legacy_names.owner(key) if batch.numbered else key, model, counts)
            for batch in self.ledger.unsent()
            for hour, key, model, counts in batch.hours
        )
        for name, caller in self._keyring.callers.items():
            for budget in caller.budgets:
                period = day[: budget.length]
                tokens = self._snapshot.spent[period].get(name, 0) + unsent.get(name, Counter())[period]
                budget.left()
                budget.set_spent(day, max(tokens, budget.spent))

    def _use_local_limits(self) -> None:
        self.ledger.check_clock()
        self._restore_budgets_from_disk()
        for caller in self._keyring.callers.values():
            caller.active_elsewhere = caller.reserved_elsewhere = 0
            if caller.limited:
                self._changed.add(caller)

    async def _save_unsent(self) -> bool:
        """Write the unsent counts to the spool. Returns False if that failed."""
        with contextlib.suppress(OSError):
            if unsent := self.ledger.unsent():
                await asyncio.to_thread(self._spool.save, unsent)
            return True
        return False


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for done in waiters:
        if not done.done():
            done.set_result(None)
