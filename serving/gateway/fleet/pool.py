"""One model's replicas: which of them may serve, and the queue of requests waiting for a slot."""

import asyncio
from time import monotonic
from typing import cast

from msgspec.structs import replace

from serving.gateway.api.errors import ApiError
from serving.gateway.config.schema import ModelConfig
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.fair_share import FairShare
from serving.gateway.fleet.queue import RequestQueue, RoutingConstraints, Waiter
from serving.gateway.fleet.replica import Replica, State
from serving.gateway.fleet.routing import LoadBalancer
from serving.gateway.fleet.slots import ReplicaSlots, SlotAllocator
from serving.gateway.logs import log

_WAIT_STEP_SECONDS = 1


def _as_replica(destination: Destination) -> Replica:
    """Narrow the type. Every Destination that a pool receives is one of its own replicas."""
    return cast(Replica, destination)


class Pool:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name = name
        self.config = config
        self.replicas: list[Replica] = []
        self.serving: list[Replica] = []
        self.unresolved: list[str] = []
        self.max_model_len: int | None = None
        """The longest context that a replica has reported."""
        self.has_passed_guard = self.has_served = False
        self.changed = asyncio.Event()
        self.fair_share = FairShare()
        self.slots = SlotAllocator()
        self.rejections = 0
        """Requests that found no replica in service. A supervisor wakes the model for them."""
        self._balancer = LoadBalancer()
        self._queue = RequestQueue()
        self._last_release = monotonic()
        self.expected = True
        """Whether its replicas may come back. Only a supervisor sets this to False."""

    @property
    def guarded(self) -> bool:
        return self.config.guard != "off" and bool(self.config.known_answers.prompts or self.config.reference)

    def counts_wrong_answers(self, replica: Replica) -> bool:
        """Whether wrong answers quarantine this replica.

        Until the model is known to pass every prompt, a minority of wrong answers may be due to the prompts.
        """
        return self.config.known_answers.confirmed or self.has_passed_guard or replica.mostly_wrong

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def longest_wait(self) -> float:
        return self._queue.longest_wait

    @property
    def idle(self) -> float:
        """Seconds since the last request ended, or 0 while any is queued or in flight."""
        return 0 if self._queue or any(replica.load for replica in self.replicas) else monotonic() - self._last_release

    @property
    def may_wait(self) -> bool:
        """Whether requests may queue while no replica serves."""
        all_wrong = self.replicas and all(replica.state == "quarantined" for replica in self.replicas)
        return bool(self.config.wait) and self.expected and not all_wrong

    @property
    def accepts_requests(self) -> bool:
        sleeping = self.expected and any(replica.hold in ("draining", "asleep") for replica in self.replicas)
        return bool(self.serving) or sleeping or self.may_wait

    def update_max_model_len(self) -> None:
        self.max_model_len = max(filter(None, [replica.max_model_len for replica in self.replicas]), default=None)

    def engines_may_serve(self, model: str) -> bool:
        """Whether to forward this name unchanged. An alias that an engine lists, or might, can be a LoRA adapter."""
        if model == self.name or model in self.config.adapters:
            return True
        replicas = self.serving or self.replicas
        return model in self.config.aliases and any(each.names is None or model in each.names for each in replicas)

    async def wait_for_model_names(self, model: str | None, timeout: float, key: str = "") -> None:
        """If `model` is an alias, wait for an engine whose model list says whether it is a LoRA adapter."""
        if not self.serving and model in self.config.aliases:
            await self.wait_until_serving(RoutingConstraints(key), timeout)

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
        return self.config.reference_confirmed or any(replica.matched_reference for replica in self.replicas)

    def _serves_unchecked(self, replica: Replica) -> bool:
        """Whether a replica serves with no verdict, so that an engine too busy for the guard causes no outage."""
        if replica.answered_wrongly or replica.mostly_wrong or not (replica.timed_out or replica.verdict):
            return False
        return not any(other.healthy and other.verdict and other.verdict.outcome == "passed" for other in self.replicas)

    def refresh(self) -> None:
        """Recompute the replicas' states after any change, then serve or reject the queued requests."""
        for replica in self.replicas:
            if (state := self._state_of(replica)) != replica.state:
                replica.state = state
                replica.answered_wrongly = state == "quarantined" or (replica.answered_wrongly and state != "serving")
                level = "warning" if state in ("down", "quarantined") else "info"
                problem = replica.quarantine_notice or replica.problem
                log("replica", level, model=self.name, replica=replica.url, state=state, problem=problem)
                self.changed.set()
        self.serving = [replica for replica in self.replicas if replica.state == "serving"]
        self.has_served |= bool(self.serving)
        self.update_max_model_len()
        self._reject_unservable()
        self._serve_queue()

    def eject(self, replica: Destination, problem: str, *, timed_out: bool = False) -> None:
        """Take a replica out of service. It must pass the guard again, since it may come back with other weights."""
        replica = _as_replica(replica)
        replica.ejections += replica.healthy
        replica.timed_out = timed_out and (replica.timed_out or replica.state == "serving")
        replica.responding, replica.problem, replica.verdict = False, problem, None
        replica.matched_reference = False
        self.refresh()

    def candidates(self, constraints: RoutingConstraints) -> list[Replica]:
        replicas = self.serving
        if constraints.only:
            replicas = [replica for replica in replicas if replica is constraints.only]
        if constraints.avoid:
            replicas = [replica for replica in replicas if (replica, replica.epoch) not in constraints.avoid]
        return replicas

    def try_acquire(self, constraints: RoutingConstraints) -> ReplicaSlots | None:
        """Like `acquire`, but returns None if it would have to wait."""
        key, sequences, affinity = constraints.key, constraints.sequences, constraints.affinity
        limit, free = self.config.replica_concurrency, self.candidates(constraints)
        if not sequences:
            return ReplicaSlots(free[0], key, 0, 0) if free else None
        # A batch request must not take the slots held back from a non-batch key that is waiting.
        if (heads := self._queue.heads) and constraints.rank[0] and not heads[0].rank[0]:
            return None
        if not (free := self.slots.with_capacity(free, self.serving, key, limit)):
            return None
        if len(free) == 1:
            chosen = free[0]
        elif self.config.routing == "round-robin":
            chosen = self._balancer.round_robin(free)
        elif affinity:
            chosen = self._balancer.by_prefix(free, affinity)
        else:
            chosen = self._balancer.least_loaded(free)
        return self.slots.take(chosen, self.serving, key, sequences, limit)

    async def acquire(self, constraints: RoutingConstraints, timeout: float) -> ReplicaSlots:
        """Returns slots on a replica, after queueing if necessary. The caller must `release` them."""
        if slots := self.try_acquire(constraints):
            return slots
        if self.is_unservable(constraints):
            raise self.unavailable()
        waiter = self._queue.add(constraints)
        if len(self._queue) > self.config.queue:
            self._resolve(self._queue.first_to_reject, self._overloaded("its queue is full"))
        try:
            await self._wait_in_queue(waiter, timeout)
        except asyncio.CancelledError:
            if waiter.outcome.done() and isinstance(outcome := waiter.outcome.result(), ReplicaSlots):
                self.release(outcome)
            raise
        finally:
            if not (resolved := waiter.outcome.done()):
                self._queue.remove(waiter)
                self._serve_queue()
        if not resolved:
            raise self._overloaded(f"no slot came free in {timeout:g} s") if self.serving else self.unavailable()
        if isinstance(outcome := waiter.outcome.result(), ApiError):
            raise outcome
        return outcome

    async def wait_until_serving(self, constraints: RoutingConstraints, timeout: float) -> None:
        """Wait in the queue as `acquire` does, without taking a slot."""
        await self.acquire(replace(constraints, sequences=0), timeout)

    def is_unservable(self, constraints: RoutingConstraints) -> bool:
        """Whether no replica can take the request, and it may not wait for one to start."""
        if self.candidates(constraints):
            return False
        return bool(constraints.only or self.serving or not self.may_wait)

    async def _wait_in_queue(self, waiter: Waiter, timeout: float) -> None:
        """Wait for the outcome. Time with no serving replica counts against `wait`, the rest against `timeout`."""
        left = {True: timeout, False: self.config.wait}
        while not waiter.outcome.done() and left[served := bool(self.serving)] > 0:
            step = min(left[served], _WAIT_STEP_SECONDS)
            await asyncio.wait([waiter.outcome], timeout=step)
            left[served] -= step

    def release(self, slots: ReplicaSlots) -> None:
        if slots.sequences:
            self.slots.release(_as_replica(slots.replica), slots)
        self._last_release = monotonic()
        if self._queue.heads:
            self._serve_queue()

    def _resolve(self, waiter: Waiter, outcome: ReplicaSlots | ApiError) -> None:
        self._queue.remove(waiter)
        waiter.outcome.set_result(outcome)

    def _serve_queue(self) -> None:
        # A lane's next request sorts after the one just served, so the heads before `index` need no second look.
        heads, limit, index = self._queue.heads, self.config.replica_concurrency, 0
        while index < len(heads) and any(self.slots.free(replica, limit) for replica in self.serving):
            if slots := self.try_acquire(heads[index].constraints):
                self._resolve(heads[index], slots)
            else:
                index += 1

    def _reject_unservable(self) -> None:
        heads, index = self._queue.heads, 0
        while index < len(heads):
            if self.is_unservable(heads[index].constraints):
                self._resolve(heads[index], self.unavailable())
            else:
                index += 1

    def _overloaded(self, reason: str) -> ApiError:
        return ApiError(503, "overloaded", f"The model '{self.name}' is overloaded: {reason}.", retry_after=1)

    def unavailable(self) -> ApiError:
        """Count a rejection, and return the 503 that says why no replica serves."""
        self.rejections += 1
        states = {replica.state for replica in self.replicas}
        if "serving" in states:
            reason = "the replica that this request needs is out of service"
        elif "checking" in states:
            reason = "its answers are being checked"
        elif states & {"draining", "asleep"}:
            reason = "it is asleep, and has not been woken yet"
        elif "quarantined" in states:
            reason = "it gave wrong answers to known prompts and is quarantined"
        else:
            reason = "it is still loading, or its engines are down"
        return ApiError(503, "model_unavailable", f"The model '{self.name}' is unavailable: {reason}.", retry_after=5)
