"""Counts the places on one model's replicas, and keeps some of them free for other keys.

A sequence takes one place. Where several keys may use the model, a key gets another place only while it holds fewer
than eight times as many as are free, as in a switch's dynamic buffer thresholds. So one key can fill eight ninths of a
replica, the next one eight ninths of the rest, and busy keys end up with equal numbers.
"""

from collections.abc import Sequence

import msgspec

from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.replica import Replica

MAX_HELD_PER_FREE_PLACE = 8


class ReplicaSlots(msgspec.Struct, gc=False):
    """One request's places on a replica."""

    replica: Destination
    key: str
    sequences: int
    excess: int
    """Sequences beyond those that its key had room for. They count against that key alone."""


def _allowance(held: int, free: int) -> int:
    return min(free, (MAX_HELD_PER_FREE_PLACE * (free + 1) - held) // (MAX_HELD_PER_FREE_PLACE + 1))


class SlotAllocator:
    """A request starts if there is room for its first sequence, so that smaller ones cannot starve it."""

    def __init__(self) -> None:
        self.shared = False
        """More than one key may use the model."""
        self._held: dict[tuple[Destination, str], int] = {}
        self._excess: dict[Destination, int] = {}

    def free(self, replica: Replica, limit: int) -> int:
        return max(0, limit - replica.load + self._excess.get(replica, 0))

    def with_room(self, candidates: list[Replica], serving: Sequence[Replica], key: str, limit: int) -> list[Replica]:
        if not self.shared:
            return [replica for replica in candidates if replica.load < limit]
        half = limit // 2
        if len(roomy := [replica for replica in candidates if replica.load < half]) == len(candidates):
            return roomy
        if self._room_in_model(serving, key, limit) <= 0:
            return roomy
        return [replica for replica in candidates if self._room_on(replica, key, limit) > 0]

    def _room_on(self, replica: Replica, key: str, limit: int) -> int:
        return _allowance(self._held.get((replica, key), 0), self.free(replica, limit))

    def _room_in_model(self, serving: Sequence[Replica], key: str, limit: int) -> int:
        """Replicas of a few places have none to keep free each, so the rule holds for their total too."""
        held = sum([min(self._held.get((replica, key), 0), limit) for replica in serving])
        free = sum([self.free(replica, limit) for replica in serving])
        room, total = _allowance(held, free), limit * len(serving)
        # The last place never goes to a key that would then have most of them, unless it is the only place.
        return room - 1 if room == free and total > 1 and 2 * (held + room) > total else room

    def take(self, replica: Replica, serving: Sequence[Replica], key: str, sequences: int, limit: int) -> ReplicaSlots:
        excess = 0
        if sequences > 1 and self.shared and replica.load + sequences > limit // 2:
            room = min(self._room_on(replica, key, limit), self._room_in_model(serving, key, limit))
            if excess := max(0, sequences - max(room, 1)):
                self._excess[replica] = self._excess.get(replica, 0) + excess
        replica.load += sequences
        self._held[replica, key] = self._held.get((replica, key), 0) + sequences
        return ReplicaSlots(replica, key, sequences, excess)

    def give_back(self, replica: Replica, slots: ReplicaSlots) -> None:
        replica.load -= slots.sequences
        if held := self._held.pop((replica, slots.key)) - slots.sequences:
            self._held[replica, slots.key] = held
        if slots.excess and (excess := self._excess.pop(replica) - slots.excess):
            self._excess[replica] = excess
