"""Allocates the concurrency slots of one model's replicas, and keeps some free for other keys.

A sequence takes one slot. If several keys may use the model, a key gets another slot only while it holds fewer than
eight times the number that are free, like a network switch's dynamic buffer thresholds. So one key can fill eight
ninths of a replica, the next one eight ninths of the rest, and busy keys converge on equal numbers.
"""

from collections.abc import Sequence

import msgspec

from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.replica import Replica

MAX_HELD_PER_FREE_SLOT = 8


class ReplicaSlots(msgspec.Struct, gc=False):
    """The slots that one request holds on a replica."""

    replica: Destination
    key: str
    sequences: int
    excess: int
    """Sequences beyond its key's allowance. They count against that key alone."""


def _allowance(held: int, free: int) -> int:
    """Returns how many more slots a key that holds `held` may take."""
    return min(free, (MAX_HELD_PER_FREE_SLOT * (free + 1) - held) // (MAX_HELD_PER_FREE_SLOT + 1))


class SlotAllocator:
    """A request starts once there is a slot for its first sequence, so that smaller requests cannot starve it."""

    def __init__(self) -> None:
        self.shared = False
        """More than one key may use the model."""
        self._held: dict[tuple[Destination, str], int] = {}
        self._excess: dict[Destination, int] = {}

    def free(self, replica: Replica, limit: int) -> int:
        return max(0, limit - replica.load + self._excess.get(replica, 0))

    def with_capacity(
        self, candidates: list[Replica], serving: Sequence[Replica], key: str, limit: int
    ) -> list[Replica]:
        """Returns the candidates on which this key may take a slot."""
        if not self.shared:
            return [replica for replica in candidates if replica.load < limit]
        half = limit // 2
        if len(lightly_loaded := [replica for replica in candidates if replica.load < half]) == len(candidates):
            return lightly_loaded
        if self._available_in_model(serving, key, limit) <= 0:
            return lightly_loaded
        return [replica for replica in candidates if self._available_on(replica, key, limit) > 0]

    def _available_on(self, replica: Replica, key: str, limit: int) -> int:
        return _allowance(self._held.get((replica, key), 0), self.free(replica, limit))

    def _available_in_model(self, serving: Sequence[Replica], key: str, limit: int) -> int:
        """Returns the key's allowance over all replicas, since a replica with few slots has none to keep free."""
        held = sum([min(self._held.get((replica, key), 0), limit) for replica in serving])
        free = sum([self.free(replica, limit) for replica in serving])
        available, total = _allowance(held, free), limit * len(serving)
        # The last slot never goes to a key that would then hold most of them, unless it is the only slot.
        return available - 1 if available == free and total > 1 and 2 * (held + available) > total else available

    def take(self, replica: Replica, serving: Sequence[Replica], key: str, sequences: int, limit: int) -> ReplicaSlots:
        excess = 0
        if sequences > 1 and self.shared and replica.load + sequences > limit // 2:
            available = min(self._available_on(replica, key, limit), self._available_in_model(serving, key, limit))
            if excess := max(0, sequences - max(available, 1)):
                self._excess[replica] = self._excess.get(replica, 0) + excess
        replica.load += sequences
        self._held[replica, key] = self._held.get((replica, key), 0) + sequences
        return ReplicaSlots(replica, key, sequences, excess)

    def release(self, replica: Replica, slots: ReplicaSlots) -> None:
        replica.load -= slots.sequences
        if held := self._held.pop((replica, slots.key)) - slots.sequences:
            self._held[replica, slots.key] = held
        if slots.excess and (excess := self._excess.pop(replica) - slots.excess):
            self._excess[replica] = excess
