"""Load balancing, with prefix affinity by rendezvous hashing with bounded loads.

A ranking depends only on the prompt and the replicas' URLs, so gateway processes agree without coordination.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2s
from typing import Protocol, TypeVar

from serving.gateway.api.affinity import Affinity

# A replica takes a request while its load is under max(floor, factor x the mean). The floor is there because a
# GPU runs a small batch at no extra cost. A follow-up has more in the KV cache, so it moves less readily.
FIRST_TURN_BOUND = (4, 1.25)
FOLLOW_UP_BOUND = (8, 1.5)
MAX_REMEMBERED_MOVES = 16384
_LOW_BITS = 2**64 - 1


class Backend(Protocol):
    url: str
    load: int


BackendT = TypeVar("BackendT", bound=Backend)


@functools.lru_cache(4096)
def _multiplier(url: str) -> int:
    return int.from_bytes(blake2s(url.encode(), digest_size=8).digest()) | 1


def _highest_ranked(replicas: Sequence[BackendT], key: int) -> BackendT:
    """Returns the replica with the highest score: a multiplicative hash of the key, with a multiplier per URL."""
    best, highest = replicas[0], -1
    for replica in replicas:
        if (score := (key + 1) * _multiplier(replica.url) & _LOW_BITS) > highest:
            best, highest = replica, score
    return best


def _bound(replicas: Sequence[Backend], factor: float) -> int:
    return math.ceil(factor * (sum([replica.load for replica in replicas]) + 1) / len(replicas))


class LoadBalancer:
    def __init__(self) -> None:
        self._counter = 0
        self._moved: OrderedDict[int, str] = OrderedDict()

    def round_robin(self, replicas: Sequence[BackendT]) -> BackendT:
        self._counter += 1
        return replicas[self._counter % len(replicas)]

    def least_loaded(self, replicas: Sequence[BackendT]) -> BackendT:
        least = min(replica.load for replica in replicas)
        return self.round_robin([replica for replica in replicas if replica.load == least])

    def by_prefix(self, replicas: Sequence[BackendT], affinity: Affinity) -> BackendT:
        """Returns the replica most likely to have the prompt's prefix cached, unless it is over the load bound."""
        floor, factor = FOLLOW_UP_BOUND if affinity.follow_up else FIRST_TURN_BOUND
        chosen = preferred = _highest_ranked(replicas, affinity.prefix)
        moved_to = self._moved.pop(affinity.conversation, None)
        if moved_to and affinity.follow_up:
            chosen = next((replica for replica in replicas if replica.url == moved_to), preferred)
        if chosen.load >= floor and chosen.load >= (bound := max(floor, _bound(replicas, factor))):
            # Ranking by conversation scatters one popular prefix over all the others.
            chosen = _highest_ranked([replica for replica in replicas if replica.load < bound], affinity.conversation)
        if chosen is not preferred:
            self._moved[affinity.conversation] = chosen.url
            if len(self._moved) > MAX_REMEMBERED_MOVES:
                self._moved.popitem(last=False)
        return chosen
