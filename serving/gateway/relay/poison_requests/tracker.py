"""Keeps a request that crashes engines from reaching a third replica, while the other requests still complete.

A crash does not identify its cause, so every request in flight is a suspect, and suspects are retried separately. A
request that is the only suspect at a second crash is rejected for a while, which clears the others. A completed
response also clears a request. Bodies are tracked per key, so a rejection reveals nothing about another key's requests.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from hashlib import sha256
from time import monotonic
from typing import cast
from weakref import WeakValueDictionary
from zlib import crc32

import msgspec

from serving.gateway.api.errors import ApiError
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.queue import RoutingConstraints
from serving.gateway.fleet.registry import Fleet
from serving.gateway.fleet.slots import ReplicaSlots
from serving.gateway.logs import log
from serving.gateway.relay.poison_requests.history import MAX_CRASHES, Crash, CrashRecord, CrashRecords, Fingerprint
from serving.gateway.relay.poison_requests.isolation import SuspectScheduler, Turn
from serving.gateway.tasks import spawn

Buffer = bytes | bytearray | memoryview

# How long identical copies of a new body are limited to two replicas, unless one completes sooner.
_TRIAL_SECONDS = 1.0
# A crashing engine can drop its requests shortly before its /health starts to fail.
CRASH_DETECTION_SECONDS = 0.5
# How long suspects are isolated: when failing over to other replicas, and after waiting for a restart.
_FAILOVER_SECONDS, _RESTART_SECONDS = 20, 60
_POLL_SECONDS = 0.05
_FINGERPRINT_BYTES = 2048


class _Copies(msgspec.Struct, gc=False):
    """The in-flight requests that share a fingerprint, and the replicas that they run on."""

    holders: int = 0
    unconfirmed: int = 0
    """Attempts that have ended, on replicas that may yet turn out to have crashed."""
    replicas: dict[Destination, int] = {}
    trial_ends: float = math.inf
    answered: bytes = b""
    """The hash of a body that completed. Another body with this fingerprint may differ in the middle."""
    survived: bool = False

    @property
    def may_spread(self) -> bool:
        if len(self.replicas) < MAX_CRASHES or self.survived:
            return True
        return not self.unconfirmed and monotonic() >= self.trial_ends

    def remove_replica(self, replica: Destination) -> None:
        if left := self.replicas.pop(replica) - 1:
            self.replicas[replica] = left


class PoisonRequestState:
    """The state shared by all of a gateway's `CrashTracker`s."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.records = CrashRecords()
        self.copies: dict[Fingerprint, _Copies] = {}
        self.crashes: WeakValueDictionary[tuple[Destination, int], Crash] = WeakValueDictionary()
        self.isolations: defaultdict[str, SuspectScheduler] = defaultdict(SuspectScheduler)
        self.tasks: set[asyncio.Task[None]] = set()


class CrashTracker:
    """Limits a request to two replicas until it is known not to crash them.

    Each `acquire` is followed by `release` or `investigate`, and the last by `close`.
    """

    __slots__ = (
        "_body",
        "_constraints",
        "_copies",
        "_delivered",
        "_digest",
        "_failed_on",
        "_fingerprint",
        "_isolation",
        "_pool",
        "_request_id",
        "_run_seconds",
        "_state",
        "_turn",
    )
    _constraints: RoutingConstraints

    def __init__(
        self, state: PoisonRequestState, pool: Pool, key: str, path: str, request_id: str, body: Sequence[Buffer]
    ) -> None:
        self._state = state
        self._pool = pool
        self._isolation = state.isolations[pool.name]
        self._request_id = request_id
        self._body = body
        self._digest = b""
        self._delivered = self._run_seconds = 0.0
        self._turn: Turn | None = None
        self._failed_on: tuple[tuple[Destination, int], ...] = ()
        """The replicas, with their epochs, that failed this request and may have crashed."""
        size, ends = sum(map(len, body)), crc32(body[0][:_FINGERPRINT_BYTES])
        if size > _FINGERPRINT_BYTES:
            ends = crc32(body[-1][-_FINGERPRINT_BYTES:], ends)
        self._fingerprint = fingerprint = pool.name, key, path, size, ends
        self._copies = state.copies.get(fingerprint) or state.copies.setdefault(fingerprint, _Copies())
        self._copies.holders += 1

    def hash_body(self) -> bytes:
        """Returns the body's SHA-256, and drops the reference to the body."""
        if not self._digest:
            digest = sha256()
            for piece in self._body:
                digest.update(piece)
            self._digest, self._body = digest.digest(), ()
        return self._digest

    def _record(self) -> CrashRecord | None:
        records = self._state.records
        return records.find(self._fingerprint, self.hash_body()) if self._fingerprint in records.fingerprints else None

    @property
    def identity(self) -> Hashable:
        return self._fingerprint, self.hash_body()

    @property
    def suspicion(self) -> int:
        """The number of crashes that it may have caused. An unconfirmed failure counts only as a first crash."""
        if self._state.records.fingerprints and (record := self._record()) and (crashes := record.suspicion):
            return crashes
        return 1 if self._failed_on else 0

    @property
    def run_seconds(self) -> float:
        record = self._record()
        return record.run_seconds if record else self._run_seconds

    async def acquire(self, constraints: RoutingConstraints, timeout: float) -> ReplicaSlots:
        """Acquire slots on a replica, such that this body has crashed or is running on at most two replicas."""
        pool, copies, self._constraints = self._pool, self._copies, constraints
        while True:
            if self.suspicion:
                if slots := await self._acquire_turn(timeout):
                    break
                continue
            slots = pool.try_acquire(constraints) or await pool.acquire(constraints, timeout)
            allowed = slots.replica in copies.replicas or copies.may_spread
            if allowed and not self._isolation.holds_new_requests and not self.suspicion:
                break
            pool.release(slots)
            await self._await_other_requests(timeout)
        self._delivered = monotonic()
        if self._turn:
            self._turn.delivered_at = self._delivered
        if copies.trial_ends == math.inf:
            copies.trial_ends = self._delivered + _TRIAL_SECONDS
        copies.replicas[slots.replica] = copies.replicas.get(slots.replica, 0) + 1
        return slots

    async def _await_other_requests(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        while not self.suspicion and self._pool.serving:
            if self._copies.may_spread and not self._isolation.holds_new_requests:
                return
            if self._copies.unconfirmed and monotonic() >= deadline:
                raise _unconfirmed_failure_error()
            await asyncio.sleep(_POLL_SECONDS)

    async def _acquire_turn(self, timeout: float) -> ReplicaSlots | None:
        """Wait to run in isolation.

        Returns None if the request's state changed meanwhile, and the caller must retry.
        """
        pool, isolation, seconds = self._pool, self._isolation, _FAILOVER_SECONDS
        self._reject_if_contained()
        if not pool.candidates(self._constraints):
            isolation.awaiting_restart += 1
            try:
                await pool.wait_until_serving(self._constraints, timeout)
            finally:
                isolation.awaiting_restart -= 1
            isolation.restarted()
            seconds = _RESTART_SECONDS
        turn = isolation.request_turn(self, monotonic() + seconds)
        try:
            await asyncio.wait([turn.granted], timeout=seconds + max(timeout, pool.config.wait))
            if not turn.granted.done():
                raise _unconfirmed_failure_error()
            if (replica := turn.granted.result()) and (slots := await self._acquire_on(replica, timeout)):
                self._turn = turn
                return slots
            return None
        finally:
            if self._turn is not turn:
                isolation.end(turn)

    async def _acquire_on(self, replica: Destination, timeout: float) -> ReplicaSlots | None:
        try:
            slots = await self._pool.acquire(msgspec.structs.replace(self._constraints, only=replica), timeout)
        except ApiError as error:
            if error.code == "model_unavailable":
                return None
            raise
        if replica in (self.eligible_replicas() or ()):
            return slots
        self._pool.release(slots)
        return None

    def eligible_replicas(self) -> Sequence[Destination] | None:
        replicas, copies, record = self._pool.candidates(self._constraints), self._copies, self._record()
        if not replicas or not self.suspicion or (record and self._is_contained(record)):
            return None
        if record and _is_confined(record):
            replicas = [replica for replica in replicas if replica.url in record.urls]
        if (record and copies.replicas) or not copies.may_spread:
            return [replica for replica in replicas if replica in copies.replicas]
        return replicas

    def _is_contained(self, record: CrashRecord) -> bool:
        if record.fatal:
            return monotonic() < record.blocked_until
        if not _is_confined(record):
            return False
        pool = self._pool
        return not any(each.url in record.urls for each in (pool.replicas if pool.may_wait else pool.serving))

    def _reject_if_contained(self) -> None:
        if not (record := self._record()) or not self._is_contained(record):
            return
        self._report(record)
        self._state.fleet.metrics.contained_requests[self._pool.name,] += 1
        seconds = math.ceil(record.blocked_until - monotonic())
        doubt = "" if record.fatal else " Another request may have caused the crashes."
        message = (
            f"Engines of '{self._pool.name}' crashed twice while running this request, so the same body is rejected "
            f"for now.{doubt} Try again in {seconds} s, or change the request."
        )
        raise ApiError(503, "request_contained", message, retry_after=seconds)

    def _report(self, record: CrashRecord) -> None:
        if record.reported:
            return
        record.reported = True
        model, key, path, _, _ = self._fingerprint
        self._state.fleet.metrics.contained_bodies[model,] += 1
        log(
            "contained",
            "warning",
            request_id=self._request_id,
            route=path,
            model=model,
            key=key,
            replicas=record.urls[-MAX_CRASHES:],
            seconds=round(record.blocked_until - monotonic()),
        )

    def release(self, slots: ReplicaSlots, *, answered: bool) -> None:
        copies = self._copies
        self._pool.release(slots)
        copies.remove_replica(slots.replica)
        if turn := self._turn:
            self._turn = None
            self._isolation.end(turn)
        if answered:
            copies.survived = True
            if copies.holders > 1 and not copies.answered:
                copies.answered = self.hash_body()
            if self._fingerprint in self._state.records.fingerprints:
                self._state.records.forget(self._fingerprint, self.hash_body())

    def investigate(self, slots: ReplicaSlots, *, failed: bool) -> None:
        """Release the slots after a failure or an early disconnect, and find out whether the replica crashed.

        Until that is known, the replica counts towards this body's limit of two.
        """
        self._pool.release(slots)
        self.hash_body()
        self._copies.holders += 1
        self._copies.unconfirmed += 1
        now, run = monotonic(), (slots.replica, slots.replica.epoch)
        self._run_seconds = now - self._delivered
        if failed:
            self._failed_on += (run,)
        task = spawn(self._confirm_crash(run, self._turn, now, self._run_seconds))
        self._turn = None
        self._state.tasks.add(task)
        task.add_done_callback(self._state.tasks.discard)

    async def _confirm_crash(self, run: tuple[Destination, int], turn: Turn | None, ended: float, ran: float) -> None:
        (replica, epoch), checks, copies = run, self._state.fleet.config.checks, self._copies
        proof_after = ended + CRASH_DETECTION_SECONDS
        deadline = proof_after + (checks.health_timeout + checks.health_interval) * checks.health_failures
        try:
            if await replica.survives(epoch, proof_after, deadline):
                copies.survived |= run in self._failed_on
            elif copies.answered != self._digest:
                self._add_crash(self._state.crashes.get(run) or self._attribute_crash(run, ended), ran)
        finally:
            self._failed_on = tuple(each for each in self._failed_on if each != run)
            copies.unconfirmed -= 1
            copies.remove_replica(replica)
            if turn:
                self._isolation.end(turn)
            self._isolation.changed.set()
            self.close()

    def _attribute_crash(self, run: tuple[Destination, int], crashed_at: float) -> Crash:
        """Attribute a crash as soon as it is first seen, so that no other request is rejected for it meanwhile."""
        crash = self._state.crashes[run] = Crash(run[0].url)
        suspects = cast(list[CrashTracker], self._isolation.likeliest(run[0], crashed_at))
        suspects = [suspect for suspect in suspects if suspect._was_suspect_before(run)]
        if len({suspect.identity for suspect in suspects}) == 1:
            suspect = suspects[0]
            crash.sole_suspect = self._state.records.open(suspect._fingerprint, suspect.hash_body())
            suspect._add_crash(crash, crashed_at - suspect._delivered)
        return crash

    def _was_suspect_before(self, run: tuple[Destination, int]) -> bool:
        record = self._record()
        return bool(record and record.suspicion) or any(each != run for each in self._failed_on)

    def _add_crash(self, crash: Crash, run_seconds: float) -> None:
        record = self._state.records.open(self._fingerprint, self._digest)
        record.add(crash, run_seconds, self._state.fleet.config.checks.containment)
        if record.fatal:
            self._report(record)

    async def await_crash_confirmation(self, attempts: int) -> None:
        """Wait briefly for a crash to be confirmed. After a second crash, raises `request_contained`."""
        if attempts > 1 or self._record():
            deadline = monotonic() + 2 * CRASH_DETECTION_SECONDS
            while self._copies.unconfirmed and monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            self._reject_if_contained()

    def close(self) -> None:
        self._body = ()
        self._copies.holders -= 1
        if not self._copies.holders:
            del self._state.copies[self._fingerprint]


def _is_confined(record: CrashRecord) -> bool:
    """Whether the body was in flight during crashes of two replicas, and may therefore run only on those."""
    return monotonic() < record.blocked_until and len(set(record.urls)) >= MAX_CRASHES and record.suspicion > 0


def _unconfirmed_failure_error() -> ApiError:
    message = "A replica failed during this request, and the cause is not yet known. Try again in 5 s."
    return ApiError(503, "model_unavailable", message, retry_after=5)
