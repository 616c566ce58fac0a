"""The retry policy: which replica a request goes to next, and whether it goes anywhere after a failure."""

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
# One that runs beside every crash that it takes to find a poison request needs more.
MAX_DELIVERIES_WITH_RESTARTS = 5

Failure = EngineResponse | UpstreamError


def _was_rejected(failure: Failure) -> bool:
    """The engine did not run the request, so the request cannot have harmed it."""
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
        """A place on a replica. Raises `Refusal` if there is none to be had."""
        timeout = self._poison_requests.fleet.config.timeouts.queue
        self._slots = await (self._tracker or self._pool).acquire(self._constraints, timeout)
        self._claim.started = True
        self.count += 1
        return self._slots.replica

    def hash_body(self) -> None:
        """The reply has begun, so the body is no longer needed."""
        if self._tracker:
            self._tracker.hash_body()

    def end(self, failure: Failure | None, *, begun: bool, answered: bool) -> None:
        """Give up the place. With no failure and no reply begun, the client left first."""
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
        """A request can cause its own failure, so only a refused connection ejects. All else prompts a check."""
        self._deliveries += not isinstance(failure, UnreachableError)
        self._epoch = replica.epoch
        if isinstance(failure, ConnectRefusedError):
            self._pool.eject(replica, str(failure))
        elif isinstance(failure, EngineResponse) and failure.status == 500:
            replica.schedule_guard_check()
        replica.schedule_health_check()

    async def may_retry(self, failure: Failure) -> bool:
        """Whether to `start` again. Raises `Refusal` if the request has been found to crash engines."""
        pool, constraints = self._pool, self._constraints
        next_constraints = replace(constraints, avoid=constraints.avoid | {(self._slots.replica, self._epoch)})
        if self._deliveries < MAX_DELIVERIES:
            if pool.candidates(next_constraints):
                self._constraints = next_constraints
                return True
            # With nowhere else to go, an engine that was only closing an idle connection gets a new one.
            if isinstance(failure, StaleConnectionError) and pool.candidates(constraints):
                return True
        if self._deliveries < MAX_DELIVERIES_WITH_RESTARTS and await self._should_wait_for_restart():
            self._constraints = next_constraints
            return True
        if self._tracker:
            await self._tracker.await_verdict(self.count)
        return False

    async def _should_wait_for_restart(self) -> bool:
        """Whether the last replica has crashed, and a restart is to be expected or has just happened."""
        if self._constraints.only or not self._pool.may_wait:
            return False
        proof_after = monotonic() + CRASH_DETECTION_SECONDS
        survived = await self._slots.replica.survives(self._epoch, proof_after, proof_after + CRASH_DETECTION_SECONDS)
        return not survived or not self._pool.serving

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()
