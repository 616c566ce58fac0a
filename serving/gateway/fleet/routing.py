"""Chooses a replica: rendezvous hashing with a bound on load.

A ranking depends only on the prompt and the replicas' URLs, so gateway processes agree without talking.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2s
from typing import Protocol, TypeVar

from serving.gateway.api.affinity import Affinity

# A replica takes a request while its load is under max(floor, factor x the mean). The floor is there because a
# GPU runs a few requests together at no cost. A follow-up has more in the cache, so it moves less readily.
FIRST_TURN_BOUND = (4, 1.25)
FOLLOW_UP_BOUND = (8, 1.5)
REMEMBERED_MOVES = 16384
_LOW_BITS = 2**64 - 1


class Target(Protocol):
    url: str
    load: int


TargetT = TypeVar("TargetT", bound=Target)


@functools.lru_cache(4096)
def _multiplier(url: str) -> int:
    return int.from_bytes(blake2s(url.encode(), digest_size=8).digest()) | 1


def _highest_ranked(replicas: Sequence[TargetT], key: int) -> TargetT:
    """A replica's score is a multiplicative hash of the key, with a multiplier of its own."""
    best, highest = replicas[0], -1
    for replica in replicas:
        if (score := (key + 1) * _multiplier(replica.url) & _LOW_BITS) > highest:
            best, highest = replica, score
    return best


def _bound(replicas: Sequence[Target], factor: float) -> int:
    return math.ceil(factor * (sum([replica.load for replica in replicas]) + 1) / len(replicas))


class Router:
    def __init__(self) -> None:
        self._turn = 0
        self._moved: OrderedDict[int, str] = OrderedDict()

    def in_turn(self, replicas: Sequence[TargetT]) -> TargetT:
        self._turn += 1
        return replicas[self._turn % len(replicas)]

    def least_loaded(self, replicas: Sequence[TargetT]) -> TargetT:
        least = min(replica.load for replica in replicas)
        return self.in_turn([replica for replica in replicas if replica.load == least])

    def by_prefix(self, replicas: Sequence[TargetT], affinity: Affinity) -> TargetT:
        floor, factor = FOLLOW_UP_BOUND if affinity.follow_up else FIRST_TURN_BOUND
        chosen = home = _highest_ranked(replicas, affinity.prefix)
        moved_to = self._moved.pop(affinity.conversation, None)
        if moved_to and affinity.follow_up:
            chosen = next((replica for replica in replicas if replica.url == moved_to), home)
        if chosen.load >= floor and chosen.load >= (bound := max(floor, _bound(replicas, factor))):
            # Ranking by conversation scatters one popular prefix over all the others.
            chosen = _highest_ranked([replica for replica in replicas if replica.load < bound], affinity.conversation)
        if chosen is not home:
            self._moved[affinity.conversation] = chosen.url
            if len(self._moved) > REMEMBERED_MOVES:
                self._moved.popitem(last=False)
        return chosen
