"""The retry policy: which replica a request goes to next, and whether it goes anywhere after a failure."""

from serving.gateway.api.affinity import Affinity
from serving.gateway.api.reply import Reply
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool, Wish
from serving.gateway.fleet.shares import Claim
from serving.gateway.relay.containment import Containment, Origin, Ticket
from serving.gateway.wire.failures import GoneError, StaleError, UnreachableError, UpstreamError

# A request that fails everywhere must not be handed to every replica in turn.
MAX_DELIVERIES = 3

Failure = Reply | UpstreamError


def _was_turned_away(failure: Failure) -> bool:
    """The engine did not run the request, so the request cannot have harmed it."""
    return failure.status == 429 if isinstance(failure, Reply) else isinstance(failure, UnreachableError)


class Attempts:
    """One request's attempts on one model. Each `start` is followed by `end`, and the last by `close`."""

    __slots__ = ("_containment", "_deliveries", "_pool", "_replica", "_ticket", "_wish", "count")
    _replica: Destination

    def __init__(
        self,
        containment: Containment,
        pool: Pool,
        claim: Claim,
        *,
        route: str,
        body: bytes | bytearray | memoryview,
        request_id: str,
        key: str,
        affinity: Affinity | None = None,
        only: Destination | None = None,
    ) -> None:
        self.count = 0
        """How many attempts have started."""
        self._containment = containment
        self._pool = pool
        self._deliveries = 0
        self._wish = Wish(affinity, (), only, False, claim.rank)
        self._ticket = Ticket(containment, pool, Origin(route, key, request_id), body) if body else None

    async def start(self) -> Destination:
        """A place on a replica. Raises `Refusal` if there is none to be had."""
        timeout = self._containment.fleet.config.timeouts.queue
        self._replica = await (self._ticket or self._pool).acquire(self._wish, timeout)
        self.count += 1
        return self._replica

    def seal(self) -> None:
        """The reply has begun, so the body is no longer needed."""
        if self._ticket:
            self._ticket.seal()

    def end(self, failure: Failure | None, *, begun: bool, answered: bool) -> None:
        """Give up the place. With no failure and no reply begun, the client left first."""
        replica = self._replica
        if failure is not None:
            self._note_failure(failure)
        if not self._ticket:
            self._pool.release(replica)
        elif failure is not None and _was_turned_away(failure):
            self._ticket.release(replica, answered=False)
        elif failure is not None or not begun:
            self._ticket.investigate(replica, failed=failure is not None)
        else:
            self._ticket.release(replica, answered=answered)

    def _note_failure(self, failure: Failure) -> None:
        """A request can cause its own failure, so only a refused connection ejects. All else prompts a check."""
        self._deliveries += not isinstance(failure, UnreachableError)
        if isinstance(failure, GoneError):
            self._pool.eject(self._replica, str(failure))
        elif isinstance(failure, Reply) and failure.status == 500:
            self._replica.doubt_answers()
        self._replica.doubt_health()

    async def may_retry(self, failure: Failure) -> bool:
        """Whether to `start` again. Raises `Refusal` if this failure was the request's second crash."""
        pool, wish, suspect = self._pool, self._wish, not _was_turned_away(failure)
        onward = wish._replace(avoid=[*wish.avoid, self._replica], suspect=wish.suspect or suspect)
        if self._deliveries < MAX_DELIVERIES:
            if pool.candidates(onward):
                self._wish = onward
                if suspect and self._ticket:
                    await self._ticket.stagger()
                return True
            # With nowhere else to go, an engine that was only closing an idle connection gets a new one.
            if isinstance(failure, StaleError) and pool.candidates(wish):
                return True
            if await self._may_wait():
                self._wish = onward._replace(avoid=())
                return True
        if self._ticket:
            await self._ticket.await_verdict(self.count)
        return False

    async def _may_wait(self) -> bool:
        """Whether the last replica has crashed, and a restart is to be expected or has just happened."""
        if self._wish.only or not self._pool.worth_waiting_for:
            return False
        life = self._replica.life
        if self._ticket:
            await self._ticket.await_inquests()
        return not self._pool.serving or self._replica.life != life

    def close(self) -> None:
        if self._ticket:
            self._ticket.close()
