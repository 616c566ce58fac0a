"""Retries the requests that a crash interrupted, one at a time per replica, so that a second crash has one suspect.

No other suspect runs on a replica until the current one completes or outlasts its first run by a margin. Most crashes
are not caused by a request, so isolation has a deadline, and a turn takes at most half of the remaining time.
"""

import asyncio
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.poison_requests.history import MAX_CRASHES
from serving.gateway.tasks import spawn
from serving.gateway.wire.deadline import wait_for_event

_BATCHING_SECONDS, _POLL_SECONDS = 0.05, 0.25
_MARGIN_FACTOR, _MARGIN_SECONDS = 2, 1
_HEAD_START_SECONDS = 2


class Suspect(Protocol):
    @property
    def identity(self) -> Hashable:
        """Equal for copies of one body."""

    @property
    def suspicion(self) -> int:
        """How many crashes, confirmed or not, it may have caused."""

    @property
    def run_seconds(self) -> float:
        """How long it had been running at those crashes."""

    def eligible_replicas(self) -> Sequence[Destination] | None:
        """Returns the replicas on which it could run now, or None if it should stop waiting."""


@dataclass(eq=False)
class Turn:
    """One suspect's request to run in isolation."""

    suspect: Suspect
    deadline: float
    granted: asyncio.Future[Destination | None]
    granted_at: float = math.inf
    delivered_at: float = math.inf

    def is_suspected(self, now: float) -> bool:
        """Outlasting its first run clears a request of one crash. After two, only a completed response does."""
        if (suspicion := self.suspect.suspicion) != 1:
            return suspicion > 1
        return now < self.delivered_at + _MARGIN_FACTOR * self.suspect.run_seconds + _MARGIN_SECONDS


class SuspectScheduler:
    """Assigns one model's suspects to replicas."""

    def __init__(self) -> None:
        self.awaiting_restart = 0
        """The number of suspects that wait in the model's queue for a replica to restart."""
        self.changed = asyncio.Event()
        self._head_start_ends = 0.0
        self._waiting: list[Turn] = []
        self._running: dict[Destination, list[Turn]] = {}
        self._granted = 0
        self._task: asyncio.Task[None] | None = None

    def restarted(self) -> None:
        self._head_start_ends = monotonic() + _HEAD_START_SECONDS

    @property
    def holds_new_requests(self) -> bool:
        """Whether new requests must wait.

        After an outage the likeliest suspect runs first, so that a second crash interrupts no new streams.
        """
        if self.awaiting_restart:
            return True
        return bool(self._waiting or self._running) and monotonic() < self._head_start_ends

    def request_turn(self, suspect: Suspect, deadline: float) -> Turn:
        """Queue a suspect. `granted` resolves to a replica, or None if it should stop waiting. Always call `end`."""
        turn = Turn(suspect, deadline, asyncio.get_running_loop().create_future())
        self._waiting.append(turn)
        self.changed.set()
        self._task = self._task or spawn(self._grant_turns())
        return turn

    def end(self, turn: Turn) -> None:
        turn.granted.cancel()
        if not turn.granted.cancelled() and (replica := turn.granted.result()):
            self._running[replica].remove(turn)
            if not self._running[replica]:
                del self._running[replica]
            self.changed.set()

    def likeliest(self, replica: Destination, crashed_at: float) -> list[Suspect]:
        """Returns the suspects most likely to have caused this crash."""
        turns = [turn for turn in self._running.get(replica, ()) if turn.delivered_at <= crashed_at]
        suspects = [turn.suspect for turn in turns if turn.suspect.suspicion]
        repeated = [suspect for suspect in suspects if suspect.suspicion >= MAX_CRASHES]
        return repeated or [turn.suspect for turn in turns if turn.is_suspected(crashed_at)] or suspects

    async def _grant_turns(self) -> None:
        try:
            await asyncio.sleep(_BATCHING_SECONDS)  # let the same crash's other requests arrive
            while self._waiting:
                self._grant()
                await wait_for_event(self.changed, _POLL_SECONDS)
        finally:
            self._task, self._granted = None, 0

    def _in_order(self) -> list[Turn]:
        """Order the waiting turns by likelihood: the latest arrival, the longest-running request, then the rest."""
        turns = [turn for turn in self._waiting if not turn.granted.done()]
        turns.sort(key=lambda turn: turn.suspect.run_seconds)
        if turns and self._granted <= 1:
            turns.insert(1 - self._granted, turns.pop())
        return turns

    def _grant(self) -> None:
        now, turns = monotonic(), self._in_order()
        suspected = {at: [turn for turn in runs if turn.is_suspected(now)] for at, runs in self._running.items()}
        self._waiting = []
        for turn in turns:
            if (replicas := turn.suspect.eligible_replicas()) is None:
                turn.granted.set_result(None)
                continue
            if not (free := [at for at in replicas if _may_start(turn, suspected.get(at, []), now)]):
                self._waiting.append(turn)
                continue
            replica = min(free, key=lambda at: len(self._running.get(at, ())))
            self._running.setdefault(replica, []).append(turn)
            suspected.setdefault(replica, []).append(turn)
            self._granted += 1
            turn.granted_at = now
            turn.granted.set_result(replica)


def _may_start(turn: Turn, suspected: list[Turn], now: float) -> bool:
    if all(other.suspect.identity == turn.suspect.identity for other in suspected):
        return True
    return now >= (suspected[-1].granted_at + turn.deadline) / 2 and turn.suspect.suspicion < MAX_CRASHES
