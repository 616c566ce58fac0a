"""One model's replicas: which of them may serve, and the queue for a place on one."""

import asyncio
from collections.abc import Collection
from time import monotonic
from typing import NamedTuple, cast

from serving.gateway.api.affinity import Affinity
from serving.gateway.api.refusals import Refusal
from serving.gateway.config.schema import ModelConfig
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.places import Places
from serving.gateway.fleet.replica import Replica, State
from serving.gateway.fleet.routing import Router
from serving.gateway.fleet.shares import Shares
from serving.gateway.logs import log

_RECOUNT_SECONDS = 1


class Wish(NamedTuple):
    """What a request asks of the replica that it gets."""

    affinity: Affinity | None = None
    avoid: Collection[Destination] = ()
    only: Destination | None = None
    suspect: bool = False
    """A replica failed under it. Such requests are dealt out evenly, so that a second death tells them apart."""
    rank: tuple[bool, float] = (False, 0.0)
    """The lowest leaves the queue first, and among equals the earliest."""


def _own(destination: Destination) -> Replica:
    """A pool gets back only what it has handed out."""
    return cast(Replica, destination)


class Pool:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name = name
        self.config = config
        self.replicas: list[Replica] = []
        self.serving: list[Replica] = []
        self.unresolved: list[str] = []
        self.seen_to_pass = False
        self.changed = asyncio.Event()
        self.shares = Shares()
        self.places = Places()
        self.rejections = 0
        """Requests that found no replica in service. A supervisor wakes the model for them."""
        self._router = Router()
        self._suspects_router = Router()
        self._queue: dict[asyncio.Future[Replica | Refusal], Wish] = {}
        self._queued_at: dict[asyncio.Future[Replica | Refusal], float] = {}
        self._last_release = monotonic()
        self.expected = True
        """Its replicas may come back. Only a supervisor knows otherwise."""

    @property
    def guarded(self) -> bool:
        return self.config.guard != "off" and bool(self.config.known_answers.prompts or self.config.reference)

    def counts_wrong_answers(self, replica: Replica) -> bool:
        """Until the model is known to pass every prompt, a minority of wrong answers may be the prompts' fault."""
        return self.config.known_answers.confirmed or self.seen_to_pass or replica.mostly_wrong

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def longest_wait(self) -> float:
        now = monotonic()
        return now - next(iter(self._queued_at.values()), now)

    @property
    def idle(self) -> float:
        return 0 if self._queue or any(replica.load for replica in self.replicas) else monotonic() - self._last_release

    @property
    def worth_waiting_for(self) -> bool:
        all_wrong = self.replicas and all(replica.state == "quarantined" for replica in self.replicas)
        return bool(self.config.wait) and self.expected and not all_wrong

    @property
    def takes_requests(self) -> bool:
        resting = self.expected and any(replica.hold in ("draining", "asleep") for replica in self.replicas)
        return bool(self.serving) or resting or self.worth_waiting_for

    @property
    def max_model_len(self) -> int | None:
        """The longest context that a replica has reported."""
        return max(filter(None, [replica.max_model_len for replica in self.replicas]), default=None)

    def engines_know(self, model: str) -> bool:
        """An alias that an engine lists, or might, can be an adapter's name, so it has to reach the engine."""
        if model == self.name or model in self.config.adapters:
            return True
        replicas = self.serving or self.replicas
        return model in self.config.aliases and any(each.names is None or model in each.names for each in replicas)

    async def learn_names(self, model: str | None, timeout: float, key: str = "") -> None:
        """Wait for an engine that can say whether an alias is an adapter's name."""
        if not self.serving and model in self.config.aliases:
            self.release(await self.acquire(Wish(), timeout))

    def _state_of(self, replica: Replica) -> State:
        if replica.hold:
            return replica.hold
        if not replica.healthy:
            return "down" if replica.problem else "starting"
        if not self.guarded or self.config.guard == "warn":
            return "serving"
        outcome = replica.verdict.outcome if replica.verdict else None
        if outcome == "degenerate" or (outcome == "wrong" and self.counts_wrong_answers(replica)):
            return "quarantined"
        if outcome == "drifted" and (replica.answered_wrongly or self._trusts_reference()):
            return "quarantined"
        if outcome in (None, "inconclusive"):
            return "serving" if replica.state == "serving" or self._serves_unchecked(replica) else "checking"
        return "serving"

    def _trusts_reference(self) -> bool:
        return self.config.reference_confirmed or any(replica.has_matched for replica in self.replicas)

    def _serves_unchecked(self, replica: Replica) -> bool:
        """An engine that is too busy for the guard is no reason for an outage."""
        if replica.answered_wrongly or replica.mostly_wrong or not (replica.lapsed or replica.verdict):
            return False
        return not any(other.healthy and other.verdict and other.verdict.outcome == "passed" for other in self.replicas)

    def refresh(self) -> None:
        """Act on whatever has changed in the replicas or the configuration."""
        for replica in self.replicas:
            if (state := self._state_of(replica)) != replica.state:
                replica.state = state
                replica.answered_wrongly = state == "quarantined" or (replica.answered_wrongly and state != "serving")
                level = "warning" if state in ("down", "quarantined") else "info"
                problem = replica.quarantine_notice or replica.problem
                log("replica", level, model=self.name, replica=replica.url, state=state, problem=problem)
                self.changed.set()
        self.serving = [replica for replica in self.replicas if replica.state == "serving"]
        self._serve_queue(everyone=True)

    def eject(self, replica: Destination, problem: str, *, silent: bool = False) -> None:
        """It may come back as another process with other weights, so it has to pass the guard again."""
        replica = _own(replica)
        replica.ejections += replica.healthy
        replica.lapsed = silent and (replica.lapsed or replica.state == "serving")
        replica.responding, replica.problem, replica.verdict = False, problem, None
        replica.has_matched = False
        self.refresh()

    def candidates(self, wish: Wish) -> list[Replica]:
        if wish.only:
            return [_own(wish.only)] if wish.only in self.serving and wish.only not in wish.avoid else []
        return [replica for replica in self.serving if replica not in wish.avoid] if wish.avoid else self.serving

    def take_place(self, wish: Wish) -> Replica | None:
        """As `acquire`, if a place is free now."""
        limit = self.config.replica_concurrency
        if not (free := [replica for replica in self.candidates(wish) if replica.load < limit]):
            return None
        if len(free) == 1:
            chosen = free[0]
        elif wish.suspect:
            chosen = self._suspects_router.in_turn(free)
        elif self.config.routing == "round-robin":
            chosen = self._router.in_turn(free)
        elif wish.affinity:
            chosen = self._router.by_prefix(free, wish.affinity)
        else:
            chosen = self._router.least_loaded(free)
        chosen.load += 1
        return chosen

    async def acquire(self, wish: Wish, timeout: float) -> Destination:
        """A place on a replica, which the caller must `release`."""
        if replica := self.take_place(wish):
            return replica
        if self._is_hopeless(wish):
            raise self.unavailable()
        if len(self._queue) >= self.config.queue:
            self._make_room(wish)
        turn: asyncio.Future[Replica | Refusal] = asyncio.get_running_loop().create_future()
        self._queue[turn], self._queued_at[turn] = wish, monotonic()
        try:
            await self._await_turn(turn, wish, timeout)
        except asyncio.CancelledError:
            if turn.done() and isinstance(outcome := turn.result(), Replica):
                self.release(outcome)
            raise
        finally:
            self._queue.pop(turn, None)
            del self._queued_at[turn]
        if not turn.done():
            raise self._overloaded(f"no place came free in {timeout:g} s") if self.serving else self.unavailable()
        if isinstance(outcome := turn.result(), Refusal):
            raise outcome
        return outcome

    def _is_hopeless(self, wish: Wish) -> bool:
        return not self.candidates(wish) and bool(wish.only or wish.avoid or not self.worth_waiting_for)

    async def _await_turn(self, turn: asyncio.Future[Replica | Refusal], wish: Wish, timeout: float) -> None:
        """The time in which no replica serves counts against `wait`, and the rest against `timeout`."""
        left = {True: timeout, False: self.config.wait}
        while not turn.done() and left[served := bool(self.candidates(wish))] > 0:
            step = min(left[served], _RECOUNT_SECONDS)
            await asyncio.wait([turn], timeout=step)
            left[served] -= step

    def _make_room(self, wish: Wish) -> None:
        """Of a full queue and a newcomer, the one that would be served last is refused."""
        last = max(reversed(self._queue), key=lambda turn: self._queue[turn].rank, default=None)
        refusal = self._overloaded("its queue is full")
        if last is None or self._queue[last].rank <= wish.rank:
            raise refusal
        del self._queue[last]
        last.set_result(refusal)

    def release(self, replica: Destination) -> None:
        _own(replica).load -= 1
        self._last_release = monotonic()
        if self._queue:
            self._serve_queue(everyone=False)

    def _serve_queue(self, *, everyone: bool) -> None:
        for turn, wish in sorted(self._queue.items(), key=lambda entry: entry[1].rank):
            replica = self.take_place(wish)
            if replica or self._is_hopeless(wish):
                del self._queue[turn]
                turn.set_result(replica or self.unavailable())
            if replica and not everyone:
                return

    def _overloaded(self, reason: str) -> Refusal:
        return Refusal(503, "overloaded", f"The model '{self.name}' is overloaded: {reason}.", retry_after=1)

    def unavailable(self) -> Refusal:
        self.rejections += 1
        states = {replica.state for replica in self.replicas}
        if "serving" in states:
            reason = "the replica that this request needs is out of service"
        elif "checking" in states:
            reason = "its answers are being checked"
        elif states & {"draining", "asleep"}:
            reason = "it is asleep, and its turn has not come"
        elif "quarantined" in states:
            reason = "it gave wrong answers to known prompts and is quarantined"
        else:
            reason = "it is still loading, or its engines are down"
        return Refusal(503, "model_unavailable", f"The model '{self.name}' is unavailable: {reason}.", retry_after=5)
