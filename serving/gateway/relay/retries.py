"""The retry policy: whether a failed request is retried, and on which replica."""

from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from serving.gateway.api.affinity import Affinity
from serving.gateway.api.response import EngineResponse
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.fair_share import Claim
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.queue import RoutingConstraints
from serving.gateway.fleet.slots import ReplicaSlots
from serving.gateway.relay.poison_requests.tracker import (
    CRASH_DETECTION_SECONDS,
    Buffer,
    CrashTracker,
    PoisonRequestState,
)
from serving.gateway.wire.errors import ConnectRefusedError, StaleConnectionError, UnreachableError, UpstreamError

# A request that fails everywhere must not be handed to every replica in turn.
MAX_DELIVERIES = 3
# A harmless request can be in flight during each crash that it takes to identify a poison request, so it needs more.
MAX_DELIVERIES_WITH_RESTARTS = 5

Failure = EngineResponse | UpstreamError


def _was_rejected(failure: Failure) -> bool:
    """Whether the engine never ran the request, in which case the request cannot have crashed it."""
    return failure.status == 429 if isinstance(failure, EngineResponse) else isinstance(failure, UnreachableError)


class RetryState:
    """One request's attempts on one model. Each `start` is followed by `end`, and the last by `close`."""

    __slots__ = (
        "_claim",
        "_constraints",
        "_deliveries",
        "_epoch",
        "_poison_requests",
        "_pool",
        "_slots",
        "_tracker",
        "count",
    )
    _slots: ReplicaSlots

    def __init__(
        self,
        poison_requests: PoisonRequestState,
        pool: Pool,
        claim: Claim,
        route: str,
        body: Buffer | Sequence[Buffer],
        request_id: str,
        key: str,
        affinity: Affinity | None = None,
        only: Destination | None = None,
    ) -> None:
        self.count = 0
        """How many attempts have started."""
        self._poison_requests = poison_requests
        self._pool = pool
        self._claim = claim
        self._deliveries = self._epoch = 0
        self._constraints = RoutingConstraints(claim.key, claim.sequences, claim.rank, affinity, only)
        pieces = (body,) if isinstance(body, Buffer) else body
        self._tracker = CrashTracker(poison_requests, pool, key, route, request_id, pieces) if any(pieces) else None

    async def start(self) -> Destination:
        """Acquire slots on a replica and return it. Raises `ApiError` if none is available in time."""
        timeout = self._poison_requests.fleet.config.timeouts.queue
        self._slots = await (self._tracker or self._pool).acquire(self._constraints, timeout)
        self._claim.started = True
        self.count += 1
        return self._slots.replica

    def hash_body(self) -> None:
        """Replace the body by its hash. Once the response has started, nothing else needs it."""
        if self._tracker:
            self._tracker.hash_body()

    def end(self, failure: Failure | None, *, begun: bool, answered: bool) -> None:
        """Release the slots. With no failure and no response begun, the client disconnected."""
        if failure is not None:
            self._record_failure(self._slots.replica, failure)
        if not self._tracker:
            self._pool.release(self._slots)
        elif failure is not None and _was_rejected(failure):
            self._tracker.release(self._slots, answered=False)
        elif failure is not None or not begun:
            self._tracker.investigate(self._slots, failed=failure is not None)
        else:
            self._tracker.release(self._slots, answered=answered)

    def _record_failure(self, replica: Destination, failure: Failure) -> None:
        """A request can cause its own failure, so only a refused connection ejects. Other failures trigger a check."""
        self._deliveries += not isinstance(failure, UnreachableError)
        self._epoch = replica.epoch
        if isinstance(failure, ConnectRefusedError):
            self._pool.eject(replica, str(failure))
        elif isinstance(failure, EngineResponse) and failure.status == 500:
            replica.schedule_guard_check()
        replica.schedule_health_check()

    async def may_retry(self, failure: Failure) -> bool:
        """Whether to `start` again. Raises `ApiError` if the request has been found to crash engines."""
        pool, constraints = self._pool, self._constraints
        next_constraints = replace(constraints, avoid=constraints.avoid | {(self._slots.replica, self._epoch)})
        if self._deliveries < MAX_DELIVERIES:
            if pool.candidates(next_constraints):
                self._constraints = next_constraints
                return True
            # With no other replica to try, reconnect: the engine may only have been closing an idle connection.
            if isinstance(failure, StaleConnectionError) and pool.candidates(constraints):
                return True
        if self._deliveries < MAX_DELIVERIES_WITH_RESTARTS and await self._should_wait_for_restart():
            self._constraints = next_constraints
            return True
        if self._tracker:
            await self._tracker.await_crash_confirmation(self.count)
        return False

    async def _should_wait_for_restart(self) -> bool:
        """Whether the last replica tried has crashed, and is expected to restart or has just restarted."""
        if self._constraints.only or not self._pool.may_wait:
            return False
        proof_after = monotonic() + CRASH_DETECTION_SECONDS
        survived = await self._slots.replica.survives(self._epoch, proof_after, proof_after + CRASH_DETECTION_SECONDS)
        return not survived or not self._pool.serving

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()
