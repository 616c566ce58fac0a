"""The counts that the store has yet to acknowledge."""

import operator
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic, time

from serving.gateway.accounts.periods import DAY, HOUR, MAX_CLOCK_DRIFT_SECONDS, MONTH, period_at, start_of
from serving.gateway.accounts.store import COUNTS, Batch, Counts, Row, add, billed
from serving.gateway.api.usage import Usage

_SETTLED_SECONDS = 600
_TRUSTED_SECONDS = 86400
_MAX_CLOCKS = 8

Place = tuple[str, str, str]


@dataclass
class _Clock:
    """The wall clock between two steps, and what was counted by it while it could still prove wrong."""

    offset: float
    """Wall time less monotonic time."""
    since: float
    counted: dict[Place, Counts] = field(default_factory=dict)


def tokens_by_key(hours: Iterable[Row]) -> dict[str, Counter[str]]:
    """For each key, by day and by month."""
    tokens: dict[str, Counter[str]] = {}
    for hour, key, _, counts in hours:
        tokens.setdefault(key, Counter()).update(dict.fromkeys((hour[:DAY], hour[:MONTH]), billed(counts)))
    return tokens


class Ledger:
    def __init__(self) -> None:
        self.writer = secrets.token_hex(12)
        self.sealed: list[Batch] = []
        """Sent, or about to be. The store may or may not have them, so they can only be sent again as they are."""
        self._open: dict[Place, Counts] = {}
        self._batches = 0
        self._hour, self._hour_begins = "", 0.0
        self._moved = False
        self._clocks = [_Clock(time() - monotonic(), monotonic())]

    def count(self, key: str, model: str, requests: int, usage: Usage, *, estimated: bool) -> None:
        now = time()
        if abs(now - monotonic() - self._clocks[-1].offset) > MAX_CLOCK_DRIFT_SECONDS:
            self._follow_step()
        if not 0 <= now - self._hour_begins < 3600:
            self._hour, self._hour_begins = period_at(now, HOUR), now // 3600 * 3600
        estimates = (requests, usage.prompt + usage.completion) if estimated else (0, 0)
        self._add((self._hour, key, model), [requests, usage.prompt, usage.cached, usage.completion, *estimates])

    def _add(self, place: Place, counts: Counts) -> None:
        for table in (self._open, self._clocks[-1].counted):
            table[place] = list(map(operator.add, table[place], counts)) if place in table else counts.copy()

    def check_clock(self) -> bool:
        """Move counts that a wrong clock put in the wrong hours. Returns whether there were any."""
        uptime = monotonic()
        if abs(time() - uptime - self._clocks[-1].offset) > MAX_CLOCK_DRIFT_SECONDS:
            self._follow_step()
        *earlier, clock = self._clocks
        if uptime - clock.since > _TRUSTED_SECONDS:
            clock.counted.clear()
        if uptime - clock.since > _SETTLED_SECONDS:
            # The clock was set back and has stayed so. What was counted before would use up a budget of the future.
            self._refile([each for each in earlier if each.offset > clock.offset])
        moved, self._moved = self._moved, False
        return moved

    def _follow_step(self) -> None:
        offset = time() - monotonic()
        for place, clock in enumerate(self._clocks):
            if abs(clock.offset - offset) <= MAX_CLOCK_DRIFT_SECONDS:
                # It is back where it was, so it was wrong in between.
                wrong, self._clocks = self._clocks[place + 1 :], self._clocks[: place + 1]
                self._refile(wrong)
                return
        self._clocks = [*self._clocks[1 - _MAX_CLOCKS :], _Clock(offset, monotonic())]

    def _refile(self, wrong: list[_Clock]) -> None:
        offset, now = self._clocks[-1].offset, time()
        for clock in wrong:
            while clock.counted:
                (hour, key, model), counts = clock.counted.popitem()
                moment = min(max(start_of(hour) + 1800 - clock.offset, clock.since) + offset, now)
                add(self._open.setdefault((hour, key, model), [0] * len(COUNTS)), [-count for count in counts])
                self._add((period_at(moment, HOUR), key, model), counts)
                self._moved = True

    def _next_batch(self) -> list[Batch]:
        hours = [(*place, counts.copy()) for place, counts in self._open.items()]
        return [Batch(self.writer, self._batches + 1, hours)] if hours else []

    def seal(self) -> list[Batch]:
        """What to send now. Counts gather in one batch for as long as an earlier one is not acknowledged."""
        if self._open and not any(batch.writer == self.writer for batch in self.sealed):
            self.sealed += self._next_batch()
            self._open, self._batches = {}, self._batches + 1
        return self.sealed

    def unsent(self) -> list[Batch]:
        return self.sealed + self._next_batch()

    def unsent_requests(self) -> int:
        return sum(counts[0] for batch in self.unsent() for *_, counts in batch.hours)

    def open_tokens(self) -> dict[str, Counter[str]]:
        """Those in no batch yet."""
        return tokens_by_key((*place, counts) for place, counts in self._open.items())
