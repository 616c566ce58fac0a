"""The queue of requests waiting for a slot on one model's replicas.

One key's requests that can go to the same replicas form a lane. If a lane's first request cannot start, none of the
others can, so only the first is examined.
"""

import asyncio
import itertools
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import msgspec

from serving.gateway.api.affinity import Affinity
from serving.gateway.api.errors import ApiError
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.fair_share import Rank
from serving.gateway.fleet.slots import ReplicaSlots


class RoutingConstraints(msgspec.Struct, gc=False):
    """A request's key, size and rank, and the replicas that it may go to."""

    key: str = ""
    sequences: int = 1
    """With 0, it only waits until one of its replicas serves."""
    rank: Rank = (False, 0.0)
    affinity: Affinity | None = None
    only: Destination | None = None
    avoid: frozenset[tuple[Destination, int]] = frozenset()
    """Replicas that failed this request, each with the epoch in which it did."""


class Waiter(NamedTuple):
    """A queued request. Sorts by rank, and then by arrival."""

    rank: Rank
    number: int
    constraints: RoutingConstraints
    outcome: asyncio.Future[ReplicaSlots | ApiError]


@dataclass(slots=True)
class _Lane:
    waiters: list[Waiter] = field(default_factory=list)
    sequences: int = 0

    @property
    def backlog(self) -> tuple[bool, int, Waiter]:
        return self.waiters[-1].rank[0], self.sequences, self.waiters[-1]


def _lane_of(constraints: RoutingConstraints) -> tuple[object, ...]:
    return constraints.key, not constraints.sequences, constraints.only, constraints.avoid


class RequestQueue:
    def __init__(self) -> None:
        self.heads: list[Waiter] = []
        """The first request of each lane, sorted."""
        self._backlogs: list[tuple[bool, int, Waiter]] = []
        self._lanes: dict[tuple[object, ...], _Lane] = {}
        self._arrivals: dict[int, float] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._arrivals)

    @property
    def longest_wait(self) -> float:
        now = monotonic()
        return now - next(iter(self._arrivals.values()), now)

    @property
    def first_to_reject(self) -> Waiter:
        """The request to shed from a full queue: the last in the lane with most sequences, batch lanes first."""
        return self._backlogs[-1][-1]

    def add(self, constraints: RoutingConstraints) -> Waiter:
        waiter = Waiter(constraints.rank, next(self._numbers), constraints, asyncio.get_running_loop().create_future())
        self._arrivals[waiter.number] = monotonic()
        if lane := self._lanes.get(name := _lane_of(constraints)):
            self._remove_from_indexes(lane)
        else:
            lane = self._lanes[name] = _Lane()
        insort(lane.waiters, waiter)
        lane.sequences += constraints.sequences or 1
        self._add_to_indexes(lane)
        return waiter

    def remove(self, waiter: Waiter) -> None:
        del self._arrivals[waiter.number]
        lane = self._lanes[name := _lane_of(waiter.constraints)]
        self._remove_from_indexes(lane)
        del lane.waiters[bisect_left(lane.waiters, waiter)]
        lane.sequences -= waiter.constraints.sequences or 1
        if lane.waiters:
            self._add_to_indexes(lane)
        else:
            del self._lanes[name]

    def _add_to_indexes(self, lane: _Lane) -> None:
        insort(self.heads, lane.waiters[0])
        insort(self._backlogs, lane.backlog)

    def _remove_from_indexes(self, lane: _Lane) -> None:
        del self.heads[bisect_left(self.heads, lane.waiters[0])]
        del self._backlogs[bisect_left(self._backlogs, lane.backlog)]
