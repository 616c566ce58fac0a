"""Keeps the ledger and the callers' limits in step with the store, and carries on alone while it is down."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from time import time
from typing import Any

from serving.catalog.paths import data_home
from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.accounts.ledger import Ledger
from serving.gateway.accounts.periods import DAY, period_at
from serving.gateway.accounts.spool import Spool
from serving.gateway.accounts.sqlite_store import SqliteStore
from serving.gateway.accounts.store import Store
from serving.gateway.api.usage import Usage
from serving.gateway.logs import log
from serving.gateway.wire.deadline import wait_for

_TICK_SECONDS = 0.5
_HUNG_SECONDS = 10
_TRACKED_SECONDS = 2


def open_store(place: str | Path | None) -> Store:
    place = place or data_home() / "usage" / "ledger.db"
    if isinstance(place, Path):
        return SqliteStore(place)
    # Its client is slow to import, and most gateways never need it.
    from serving.gateway.accounts.valkey_store import ValkeyStore

    return ValkeyStore(place)


class Books:
    def __init__(
        self,
        place: Store | str | Path | None = None,
        keyring: Keyring | None = None,
        numbered_names: Mapping[str, str] | None = None,
    ) -> None:
        self.ledger = Ledger()
        self.store = open_store(place) if isinstance(place, str | Path | None) else place
        self.consulted = False
        """A key with limits has to `consult` before it enters, and after it leaves."""
        self.problem: str | None = None
        self._keyring = Keyring() if keyring is None else keyring
        self._spool = Spool(data_home(), self.store.name, self.ledger.writer)
        self._changed: set[Caller] = set()
        self._entering: Counter[Caller] = Counter()
        self._waiting: list[asyncio.Future[None]] = []
        self._tracked: set[asyncio.Future[Any]] = set()
        self._due = asyncio.Event()
        self._closing = False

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

    def announce(self, caller: Caller) -> None:
        self._changed.add(caller)
        self._due.set()

    async def consult(self, caller: Caller, *, entering: bool) -> None:
        self._changed.add(caller)
        self._entering[caller] += entering
        await self._next_exchange()

    async def flush(self) -> None:
        """Give the store a moment to take what has been counted so far."""
        await self._await_tracked()
        if not self.problem:
            await asyncio.wait([self._next_exchange()], timeout=2)

    def review_keys(self) -> None:
        self._changed.update(caller for caller in self._keyring.callers.values() if caller.limited)
        self._due.set()

    async def keep(self) -> None:
        """Runs until `close` is called."""
        log("store", store=self.store.name, state="opening")
        self.ledger.sealed += await asyncio.to_thread(self._spool.adopt)
        while not self._closing:
            await self._take_turn()
            await wait_for(self._due, _TICK_SECONDS)
        await self._await_tracked()
        await self._take_turn()
        if not self.problem:
            await self._take_turn()  # A batch from before an outage goes alone.
        self.consulted = False
        if self.problem and not await self._save_unsent():
            log("usage_lost", "error", hours=[row for batch in self.ledger.unsent() for row in batch.hours])
        await self.store.close()

    def close(self) -> None:
        self._closing = True
        self._due.set()

    async def _take_turn(self) -> None:
        """One exchange, on behalf of all who wait."""
        waiting, self._waiting = self._waiting, []
        was_down = self.problem
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                await self._exchange()
            self.problem = None
        except Exception as error:  # noqa: BLE001 - requests are waiting, whatever the store or its client does
            self.problem = f"{self.store.name}: {str(error) or 'it does not answer'}"
            waiting, self._waiting = waiting + self._waiting, []
            self._entering.clear()
        self.consulted = self.store.shared and not self.problem
        for done in waiting:
            if not done.done():
                done.set_result(None)
        # Those let in must have entered before the next exchange says how many are active.
        await asyncio.sleep(0)
        if self.problem:
            await self._carry_on_alone(newly=not was_down)
        elif was_down:
            log("store", store=self.store.name, state="up")
            self._due.set()
        elif self._spool.in_use:
            # Not on the turn that ends an outage: the spool also holds the batch that follows it.
            await asyncio.to_thread(self._spool.clear)

    async def _exchange(self) -> None:
        changed, self._changed = self._changed, set()
        entering, self._entering = self._entering, Counter()
        callers = [caller for caller in changed if self.store.shared or caller.budgets]
        batches, day = self.ledger.seal(), period_at(time(), DAY)
        # Tokens that are in no batch yet are reported as reserved, so other gateways never miss them.
        held = self.ledger.open_tokens()
        questions = [caller.question(entering[caller], held.get(caller.name, {}).get(day, 0)) for caller in callers]
        standings = await self.store.exchange(self.ledger.writer, batches, questions, day)
        self.ledger.sealed = []
        unsent = self.ledger.open_tokens()
        for caller, question, standing in zip(callers, questions, standings, strict=True):
            caller.adopt(standing, day, unsent.get(caller.name, {}))
            if self.store.shared and (question.active or question.entering or question.reserved):
                self._changed.add(caller)  # Its places are leased, so they are reported until they are free.

    async def _carry_on_alone(self, *, newly: bool) -> None:
        if newly:
            log("store", "warning", store=self.store.name, state="down", problem=self.problem)
        for caller in self._keyring.callers.values():
            caller.active_elsewhere = caller.reserved_elsewhere = 0
            if caller.limited:
                self._changed.add(caller)
        await self._save_unsent()

    async def _save_unsent(self) -> bool:
        with contextlib.suppress(OSError):
            if unsent := self.ledger.unsent():
                await asyncio.to_thread(self._spool.save, unsent)
            return True
        return False


def StoredBooks(place: Store, keyring: Keyring, _: Path) -> Books:
    return Books(place, keyring, {})
