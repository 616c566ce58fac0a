"""Keeps the ledger and the callers' limits in step with the store, and carries on alone while it is down."""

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
from serving.gateway.accounts.legacy_names import Renames
from serving.gateway.accounts.migration import Migration
from serving.gateway.accounts.periods import DAY, period_at
from serving.gateway.accounts.query_limits import QueryLimits
from serving.gateway.accounts.snapshot import Snapshot, SnapshotFile
from serving.gateway.accounts.spool import Spool
from serving.gateway.accounts.sqlite_store import SqliteStore
from serving.gateway.accounts.store import Answer, Question, Store
from serving.gateway.api.usage import Usage
from serving.gateway.logs import log
from serving.gateway.wire.deadline import wait_for_event

FLUSH_VARIABLE = "PATCHBAY_FLUSH_SECONDS"
_TICK_SECONDS = 0.5
_HUNG_SECONDS = 10
_TRACKED_SECONDS = _FLUSH_SECONDS = 2
_WARNING_SECONDS = 86400


def open_store(place: str | Path | None) -> Store:
    if not isinstance(place, str):
        return SqliteStore(place or default_ledger())
    # Its client is slow to import, and most gateways never need it.
    from serving.gateway.accounts.valkey_store import ValkeyStore

    return ValkeyStore(place)


def _last_flush_seconds() -> int:
    text = os.environ.get(FLUSH_VARIABLE, "").strip() or "0"
    if not (text.isdecimal() and len(text) <= 6):
        raise UsageError(f"{FLUSH_VARIABLE} must be a whole number of seconds, under a million.")
    return int(text)


class Accounting:
    def __init__(self, place: str | Path | None, keyring: Keyring, positional_names: Mapping[str, str]) -> None:
        self.ledger = Ledger()
        self.store = open_store(place)
        self.renames = Renames(positional_names)
        self.queries = QueryLimits()
        self.sync_required = False
        """A key with limits has to `sync_limits` before it enters, and after it leaves."""
        self.problem: str | None = None
        self._warnings: dict[str, float] = {}
        self._keyring = keyring
        label = store_label(place or default_ledger(), self.store.name)
        self._migration = Migration(home(), self.store, self._warn) if label == "default" else None
        format_1_spool = None if self._migration else home() / "unsent" / short_hash(self.store.name)
        self._spool = Spool(data_home() / "unsent" / label, self.ledger.writer, format_1_spool)
        self._snapshot_file = SnapshotFile(data_home(), label)
        self._snapshot, self._saved = Snapshot(), Snapshot()
        self._changed: set[Caller] = set()
        self._entering: Counter[Caller] = Counter()
        self._waiting: list[asyncio.Future[None]] = []
        self._tracked: set[asyncio.Future[Any]] = set()
        self._due, self._started, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._opened = self._closing = False
        self._day = ""
        self._last_flush_seconds = _last_flush_seconds()

    @property
    def warning(self) -> str | None:
        """What went wrong in the last day, though the store works."""
        texts = [text for text, ends in list(self._warnings.items()) if ends > monotonic()]
        if self._migration and self._opened and not self._migration.complete.is_set():
            texts.append("The history of earlier ledgers is still being merged.")
        return " ".join(texts) or None

    def _warn(self, text: str) -> None:
        if self._warnings.get(text, -math.inf) < monotonic() + _WARNING_SECONDS - 60:
            log("store", "warning", store=self.store.name, state="incomplete", problem=text)
            self._warnings[text] = monotonic() + _WARNING_SECONDS

    def count(self, caller: Caller, model: str, requests: int, usage: Usage, *, estimated: bool = False) -> None:
        self.ledger.count(caller.name, model, requests, usage, estimated=estimated)
        if caller.limited:
            caller.spend(usage.prompt + usage.completion)
            self._changed.add(caller)

    def track(self, task: asyncio.Future[Any]) -> None:
        """Register a task that is about to `count`. Reports and the shutdown wait briefly for it."""
        self._tracked.add(task)
        task.add_done_callback(self._tracked.discard)

    async def _await_tracked(self) -> None:
        if self._tracked:
            await asyncio.wait(self._tracked, timeout=_TRACKED_SECONDS)

    def _next_exchange(self) -> asyncio.Future[None]:
        self._waiting.append(done := asyncio.get_running_loop().create_future())
        self._due.set()
        return done

    def schedule_sync(self, caller: Caller) -> None:
        """As `sync_limits`, without waiting."""
        self._changed.add(caller)
        self._due.set()

    async def sync_limits(self, caller: Caller, *, entering: bool) -> None:
        """Wait until the caller's limits are those of all gateways, or the store has been found to be down."""
        if (self.store.shared or caller.budgets) and not self._closed.is_set():
            self._changed.add(caller)
            self._entering[caller] += entering
            await self._next_exchange()

    async def flush(self, caller: Caller | None = None) -> None:
        """Give the store a moment to take what has been counted so far, and to update the caller's budgets."""
        await self._started.wait()
        await self._await_tracked()
        if caller and caller.budgets:
            self._changed.add(caller)
        if not self.problem:
            await asyncio.wait([self._next_exchange()], timeout=_FLUSH_SECONDS)

    def resync_keys(self) -> None:
        self._changed.update(caller for caller in self._keyring.callers.values() if caller.limited)
        self._due.set()

    async def run(self) -> None:
        """Runs until `close` is called."""
        log("store", store=self.store.name, state="opening")
        self._snapshot = await asyncio.to_thread(self._snapshot_file.load)
        if self._snapshot.owners is not None:
            self.renames = Renames(self._snapshot.owners)
        self._snapshot.owners = self.renames.owners
        self.ledger.sealed += await asyncio.to_thread(self._spool.adopt)
        self._recall_spending()
        saver = asyncio.create_task(self._keep_snapshot())
        while not self._closing:
            await self._take_turn()
            self._started.set()
            await wait_for_event(self._due, _TICK_SECONDS)
        await self._finish()
        self._spool.unlock()
        await saver
        await self.store.close()

    async def _finish(self) -> None:
        await self._await_tracked()
        await self._take_turn()
        deadline = monotonic() + self._last_flush_seconds
        while self.problem and self.ledger.unsent() and monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
            await self._take_turn()
        if not self.problem:
            await self._take_turn()  # A batch from before an outage goes alone.
        self.sync_required = False
        self._closed.set()
        _wake(self._waiting)
        if self._migration:
            self._migration.stop()
        # Where the last flush is given time, the data folder may not outlive the process.
        if (unsent := self.ledger.unsent()) and (not await self._save_unsent() or self._last_flush_seconds):
            log("usage_lost", "error", hours=[row for batch in unsent for row in batch.hours])

    def close(self) -> None:
        self._closing = True
        self._due.set()

    async def _keep_snapshot(self) -> None:
        """Beside the exchanges, so that no request waits for it."""
        last = False
        while not last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _TICK_SECONDS)
            last = self._closed.is_set()
            if self._snapshot != self._saved:
                copy = self._snapshot.copy()
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._snapshot_file.save, copy.copy())
                    self._saved = copy

    async def _take_turn(self) -> None:
        """One exchange, on behalf of all who wait."""
        waiting: list[asyncio.Future[None]] = []
        was_down = self.problem
        try:
            if not self._opened:
                await self._open()
            waiting, self._waiting = self._waiting, []
            async with asyncio.timeout(_HUNG_SECONDS):
                self.sync_required = await self._exchange()
            self.problem = None
        except Exception as error:  # noqa: BLE001 - requests are waiting, whatever the store or its client does
            self.problem, self.sync_required = f"{self.store.name}: {str(error) or 'it does not answer'}", False
            waiting, self._waiting = waiting + self._waiting, []
            self._entering.clear()
            self._carry_on_alone()
        _wake(waiting)
        # Those let in must have entered before the next exchange says how many are active.
        await asyncio.sleep(0)
        if self.problem:
            if not was_down:
                log("store", "warning", store=self.store.name, state="down", problem=self.problem)
            await self._save_unsent()
        elif was_down:
            log("store", store=self.store.name, state="up")
            self._due.set()
        elif self._spool.in_use:
            # Not on the turn that ends an outage: the spool also holds the batch that follows it.
            await asyncio.to_thread(self._spool.clear)

    async def _open(self) -> None:
        async with asyncio.timeout(_HUNG_SECONDS):
            self.renames = await self.renames.settle(self.store)
        self._snapshot.owners = self.renames.owners
        if self._migration:
            await self._migration.start(period_at(time(), DAY), self.resync_keys)
        with contextlib.suppress(OSError):
            if not self._migration and not self._snapshot.store_id and (default := default_ledger()).exists():
                advice = f"To add the default ledger's usage to this store, run: patchbay merge-usage {default}"
                log("new_store", store=self.store.name, advice=advice)
        self._opened = True

    def _question(self, caller: Caller, entering: int, unsent: int, known: tuple[dict[str, int], ...]) -> Question:
        question = caller.question(entering, unsent)
        question.key, question.former_names = self.renames.stored(caller.name), self.renames.former(caller.name)
        question.known_day, question.known_month = (spent.get(caller.name, 0) for spent in known)
        return question

    async def _exchange(self) -> bool:
        """Returns whether requests have to consult."""
        day = period_at(time(), DAY)
        if self.ledger.check_clock() or day != self._day:
            self._day = day
            self.resync_keys()
        changed, self._changed = self._changed, set()
        entering, self._entering = self._entering, Counter()
        callers = [caller for caller in changed if self.store.shared or caller.budgets]
        batches = [self.renames.for_store(batch) for batch in self.ledger.seal()]
        unsent, known = self.ledger.open_tokens(), self._snapshot.of(day)
        questions = [
            self._question(caller, entering[caller], unsent.get(caller.name, Counter())[day], known)
            for caller in callers
        ]
        answer = await self.store.sync(self.ledger.writer, batches, questions, day)
        self.ledger.sealed = []
        unsent = self.ledger.open_tokens()
        for caller, question, standing in zip(callers, questions, answer.standings, strict=True):
            caller.adopt(standing, day, unsent.get(caller.name, {}))
            if caller.budgets:
                known[0][caller.name], known[1][caller.name] = standing.day_tokens, standing.month_tokens
            if question.reserved or (self.store.shared and (question.active or question.entering)):
                self._changed.add(caller)  # What it holds is leased, so it is reported until it is free.
        self._check_for_loss(answer)
        return answer.sync_limits

    def _check_for_loss(self, answer: Answer) -> None:
        replaced = self._snapshot.store_id not in ("", answer.store_id)
        self._snapshot.store_id = answer.store_id
        restored = any(standing.restored_tokens for standing in answer.standings)
        if replaced or restored:
            self._warn(
                f"{self.store.name} has lost usage. What this gateway knew to be spent of current budgets is written "
                "back, as estimated tokens."
            )
        elif answer.reopened:
            self._warn(f"{self.store.name} was removed or replaced while in use. Its usage is written back.")
        if replaced or answer.reopened:
            self._opened, self._saved = False, Snapshot()
        if replaced or restored or answer.reopened or answer.stale:
            self.resync_keys()

    def _recall_spending(self) -> None:
        """Until the store answers, a budget has spent what the store last said, and what the store has yet to take."""
        day = period_at(time(), DAY)
        self._snapshot.of(day)
        unsent = tokens_by_key(
            (hour, self.renames.owner(key) if batch.numbered else key, model, counts)
            for batch in self.ledger.unsent()
            for hour, key, model, counts in batch.hours
        )
        for name, caller in self._keyring.callers.items():
            for budget in caller.budgets:
                period = day[: budget.length]
                tokens = self._snapshot.spent[period].get(name, 0) + unsent.get(name, Counter())[period]
                budget.left()
                budget.set_spent(day, max(tokens, budget.spent))

    def _carry_on_alone(self) -> None:
        self.ledger.check_clock()
        self._recall_spending()
        for caller in self._keyring.callers.values():
            caller.active_elsewhere = caller.reserved_elsewhere = 0
            if caller.limited:
                self._changed.add(caller)

    async def _save_unsent(self) -> bool:
        with contextlib.suppress(OSError):
            if unsent := self.ledger.unsent():
                await asyncio.to_thread(self._spool.save, unsent)
            return True
        return False


def _wake(waiting: list[asyncio.Future[None]]) -> None:
    for done in waiting:
        if not done.done():
            done.set_result(None)
