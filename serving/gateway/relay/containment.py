"""Keeps a request that kills engines from reaching a third.

Nobody can tell which of a replica's requests killed it, so each one that was cut off is charged with the death.
A body with two deaths is refused for a while, and one that gets its answer is cleared.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from hashlib import sha256
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from serving.gateway.api.refusals import Refusal
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool, Wish
from serving.gateway.fleet.rosters import Fleet, spawn
from serving.gateway.logs import log

MAX_DEATHS = 2
REMEMBERED_BODIES = 16384
_REMEMBERED_SECONDS = 3600
_MOST_DOUBLINGS = 4
# How long a new body's copies stay on two replicas, unless one is answered sooner.
_TRIAL_SECONDS = 1.0
# A dying engine can drop its requests a moment before its /health says so.
_DYING_SECONDS = 0.5
_LONGEST_STAGGER = 1.0
_POLL_SECONDS = 0.05
_SKETCHED_BYTES = 2048

Sketch = tuple[str, str, str, int, int]
"""The model, the key, the path, and a body's length and ends. It spares most requests the hashing of a body."""


class Origin(NamedTuple):
    path: str
    key: str
    id: str | bytes


class Record:
    """The deaths under one body."""

    __slots__ = ("deaths", "forget_at", "refused_until")

    def __init__(self) -> None:
        self.deaths: list[tuple[str, int]] = []
        self.refused_until = self.forget_at = 0.0

    def charge(self, replica: str, life: int, refusal_seconds: float) -> bool:
        """Count a death, once however many copies it cut off. Returns whether a refusal begins."""
        if (replica, life) in self.deaths:
            return False
        self.deaths = [*self.deaths[1 - MAX_DEATHS - _MOST_DOUBLINGS :], (replica, life)]
        now = monotonic()
        if begins := len(self.deaths) >= MAX_DEATHS and now >= self.refused_until:
            self.refused_until = now + refusal_seconds * 2 ** (len(self.deaths) - MAX_DEATHS)
        self.forget_at = max(now, self.refused_until) + _REMEMBERED_SECONDS
        return begins


class Records:
    """Of bounded size. A body that keeps coming back is the last to be forgotten."""

    def __init__(self) -> None:
        self._records: OrderedDict[tuple[Sketch, bytes], Record] = OrderedDict()
        self.sketches: Counter[Sketch] = Counter()

    def find(self, sketch: Sketch, digest: bytes) -> Record | None:
        if (record := self._records.get((sketch, digest))) is None:
            return None
        if monotonic() >= record.forget_at:
            self.forget(sketch, digest)
            return None
        self._records.move_to_end((sketch, digest))
        return record

    def open(self, sketch: Sketch, digest: bytes) -> Record:
        if (record := self.find(sketch, digest)) is None:
            record = self._records[sketch, digest] = Record()
            self.sketches[sketch] += 1
            if len(self._records) > REMEMBERED_BODIES:
                self.forget(*next(iter(self._records)))
        return record

    def forget(self, sketch: Sketch, digest: bytes) -> None:
        if self._records.pop((sketch, digest), None):
            self.sketches[sketch] -= 1
            if not self.sketches[sketch]:
                del self.sketches[sketch]


class _Copies(msgspec.Struct, gc=False):
    """The requests in progress that have one sketch, and the replicas that they put at risk."""

    holders: int = 0
    inquests: int = 0
    replicas: dict[Destination, int] = {}
    trial_ends: float = math.inf
    answered: bytes = b""
    """The digest of a body that got its answer. Another with this sketch may differ in its middle."""
    survived: bool = False

    @property
    def seem_harmless(self) -> bool:
        return self.survived or (not self.inquests and monotonic() >= self.trial_ends)

    def leave(self, replica: Destination) -> None:
        if left := self.replicas.pop(replica) - 1:
            self.replicas[replica] = left


class Containment:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.records = Records()
        self.copies: dict[Sketch, _Copies] = {}
        self.inquests: set[asyncio.Task[None]] = set()


class Ticket:
    """One request's leave to run. Each `acquire` is followed by `release` or `investigate`, and all by `close`."""

    __slots__ = ("_body", "_call", "_copies", "_delivered", "_digest", "_owner", "_pool", "_sketch")

    def __init__(self, owner: Containment, pool: Pool, call: Any, body: bytes | bytearray | memoryview) -> None:
        self._owner = owner
        self._pool = pool
        self._call = call
        self._body = body
        self._digest = b""
        self._delivered = 0.0
        ends = hash((bytes(body[:_SKETCHED_BYTES]), bytes(body[-_SKETCHED_BYTES:])))
        self._sketch = sketch = pool.name, call.key, call.path, len(body), ends
        self._copies = owner.copies.get(sketch) or owner.copies.setdefault(sketch, _Copies())
        self._copies.holders += 1

    def seal(self) -> bytes:
        """Hash the body and let go of it."""
        if not self._digest:
            self._digest, self._body = sha256(self._body).digest(), bytearray()
        return self._digest

    def _record(self) -> Record | None:
        records = self._owner.records
        return records.find(self._sketch, self.seal()) if self._sketch in records.sketches else None

    def _refuse_if_fatal(self, record: Record | None) -> None:
        if record and (seconds := math.ceil(record.refused_until - monotonic())) > 0:
            self._owner.fleet.metrics.contained_requests[self._pool.name,] += 1
            message = (
                f"Two replicas of '{self._pool.name}' died while running this request, so the same body is refused "
                f"for now. It may only have run beside the cause. Try again in {seconds} s, or change the request."
            )
            raise Refusal(503, "request_contained", message, retry_after=seconds)

    def _may_try(self, replica: Destination) -> bool:
        copies = self._copies
        if self._owner.records.sketches and (record := self._record()):
            return monotonic() >= record.refused_until and (not copies.replicas or replica in copies.replicas)
        return replica in copies.replicas or len(copies.replicas) < MAX_DEATHS or copies.seem_harmless

    async def acquire(self, wish: Wish, timeout: float) -> Destination:
        """A place on a replica, such that the dead ones and those at risk are never more than two."""
        pool, copies, give_up = self._pool, self._copies, monotonic() + timeout
        while True:
            narrowed = wish
            if self._owner.records.sketches and (record := self._record()):
                self._refuse_if_fatal(record)
                taken = [replica for replica in pool.candidates(wish) if replica in copies.replicas]
                others = [replica for replica in pool.replicas if taken and replica not in taken]
                narrowed = wish._replace(avoid=[*wish.avoid, *others], suspect=True)
            replica = pool.take_place(narrowed) or await pool.acquire(narrowed, timeout)
            if self._may_try(replica):
                break
            pool.release(replica)
            await self._await_news(give_up)
        self._delivered = monotonic()
        if copies.trial_ends == math.inf:
            copies.trial_ends = self._delivered + _TRIAL_SECONDS
        copies.replicas[replica] = copies.replicas.get(replica, 0) + 1
        return replica

    async def _await_news(self, give_up: float) -> None:
        copies = self._copies
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            record = self._record()
            if not record and (copies.seem_harmless or len(copies.replicas) < MAX_DEATHS):
                return
            self._refuse_if_fatal(record)
            if (record or copies.inquests) and monotonic() >= give_up:
                message = "A replica failed under this request, and it is not yet known why. Try again in 5 s."
                raise Refusal(503, "model_unavailable", message, retry_after=5)
            if record:
                return

    def release(self, replica: Destination, *, answered: bool) -> None:
        copies = self._copies
        self._pool.release(replica)
        copies.leave(replica)
        if answered:
            copies.survived = True
            if copies.holders > 1 and not copies.answered:
                copies.answered = self.seal()
            if self._sketch in self._owner.records.sketches:
                self._owner.records.forget(self._sketch, self.seal())

    def investigate(self, replica: Destination, *, failed: bool) -> None:
        """The replica failed, or the client left before any reply. It stays at risk until its fate is known."""
        self._pool.release(replica)
        self.seal()
        self._copies.holders += 1
        self._copies.inquests += 1
        task = spawn(self._hold_inquest(replica, replica.life, failed))
        self._owner.inquests.add(task)
        task.add_done_callback(self._owner.inquests.discard)

    async def _hold_inquest(self, replica: Destination, life: int, failed: bool) -> None:
        checks, copies = self._owner.fleet.config.checks, self._copies
        proof_after = monotonic() + _DYING_SECONDS
        give_up = proof_after + (checks.health_timeout + checks.health_interval) * checks.health_failures
        try:
            if await replica.survives(life, proof_after, give_up):
                copies.survived |= failed
            elif copies.answered != self._digest:
                self._charge(replica, life, checks.containment)
        finally:
            copies.inquests -= 1
            copies.leave(replica)
            self.close()

    def _charge(self, replica: Destination, life: int, refusal_seconds: float) -> None:
        record, call = self._owner.records.open(self._sketch, self._digest), self._call
        if record.charge(replica.url, life, refusal_seconds):
            self._owner.fleet.metrics.contained_bodies[self._pool.name,] += 1
            log(
                "contained",
                "warning",
                request_id=call.id if isinstance(call.id, str) else call.id.decode(),
                route=call.path,
                model=self._pool.name,
                key=call.key,
                replicas=[url for url, _ in record.deaths[-MAX_DEATHS:]],
                seconds=round(record.refused_until - monotonic()),
            )

    async def stagger(self) -> None:
        """The likeliest killer is the last to have arrived. Those that ran for longer let it go first."""
        await asyncio.sleep(min(monotonic() - self._delivered, _LONGEST_STAGGER))

    async def await_verdict(self, attempts: int = 0) -> None:
        """Before a last failure is reported: if it may be the second death, the client should hear of the refusal."""
        if (attempts or self._call.attempts) > 1 or self._record():
            await self.await_inquests()
            self._refuse_if_fatal(self._record())

    async def await_inquests(self) -> None:
        give_up = monotonic() + 2 * _DYING_SECONDS
        while self._copies.inquests and monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._copies.holders -= 1
        if not self._copies.holders:
            del self._owner.copies[self._sketch]
