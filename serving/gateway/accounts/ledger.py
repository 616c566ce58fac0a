"""Buffers usage counts in memory until the store acknowledges them, and corrects them after clock steps."""

import operator
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic, time

from serving.gateway.accounts.periods import DAY, HOUR, MAX_CLOCK_DRIFT_SECONDS, MONTH, period_at, start_of
from serving.gateway.accounts.store import COUNT_NAMES, Batch, Counts, Row, add, billed_tokens
from serving.gateway.api.usage import Usage

_SETTLED_SECONDS = 600
_TRUSTED_SECONDS = 86400
_MAX_CLOCKS = 8

RowKey = tuple[str, str, str]
"""An hour, a key's name and a model."""


@dataclass
class _ClockSegment:
    """The time between two steps of the wall clock, with the counts to move if that clock proves wrong."""

    offset: float
    """Wall time minus monotonic time."""
    since: float
    counted: dict[RowKey, Counts] = field(default_factory=dict)


def tokens_by_key(hours: Iterable[Row]) -> dict[str, Counter[str]]:
    """Returns each key's billed tokens for each day and each month."""
    tokens: dict[str, Counter[str]] = {}
    for hour, key, _, counts in hours:
        tokens.setdefault(key, Counter()).update(dict.fromkeys((hour[:DAY], hour[:MONTH]), billed_tokens(counts)))
    return tokens


class Ledger:
    def __init__(self) -> None:
        self.writer = secrets.token_hex(12)
        self.sealed: list[Batch] = []
        """Batches that were or are about to be sent. The store may have them, so a retry must send them unchanged."""
        self._open: dict[RowKey, Counts] = {}
        self._batches = 0
        self._hour, self._hour_begins = "", 0.0
        self._moved = False
        self._clocks = [_ClockSegment(time() - monotonic(), monotonic())]

    def count(self, key: str, model: str, requests: int, usage: Usage, *, estimated: bool) -> None:
        now = time()
        if abs(now - monotonic() - self._clocks[-1].offset) > MAX_CLOCK_DRIFT_SECONDS:
            self._handle_clock_step()
        if not 0 <= now - self._hour_begins < 3600:
            self._hour, self._hour_begins = period_at(now, HOUR), now // 3600 * 3600
        estimates = (requests, usage.prompt + usage.completion) if estimated else (0, 0)
        self._add((self._hour, key, model), [requests, usage.prompt, usage.cached, usage.completion, *estimates])

    def _add(self, row_key: RowKey, counts: Counts) -> None:
        for table in (self._open, self._clocks[-1].counted):
            table[row_key] = list(map(operator.add, table[row_key], counts)) if row_key in table else counts.copy()

    def check_clock(self) -> bool:
        """Move counts that a wrong clock put in the wrong hours. Returns whether any moved since the last call."""
        uptime = monotonic()
        if abs(time() - uptime - self._clocks[-1].offset) > MAX_CLOCK_DRIFT_SECONDS:
            self._handle_clock_step()
        *earlier, clock = self._clocks
        if uptime - clock.since > _TRUSTED_SECONDS:
            clock.counted.clear()
        if uptime - clock.since > _SETTLED_SECONDS:
            # The clock was set back and stayed there. Earlier counts would use up a future period's budget.
            self._move_counts([each for each in earlier if each.offset > clock.offset])
        moved, self._moved = self._moved, False
        return moved

    def _handle_clock_step(self) -> None:
        offset = time() - monotonic()
        for index, clock in enumerate(self._clocks):
            if abs(clock.offset - offset) <= MAX_CLOCK_DRIFT_SECONDS:
                # The clock is back at an earlier offset, so the segments in between were wrong.
                wrong, self._clocks = self._clocks[index + 1 :], self._clocks[: index + 1]
                self._move_counts(wrong)
                return
        self._clocks = [*self._clocks[1 - _MAX_CLOCKS :], _ClockSegment(offset, monotonic())]

    def _move_counts(self, wrong: list[_ClockSegment]) -> None:
        """Subtract these segments' counts from their hours, and add them to the hours by the current clock."""
        offset, now = self._clocks[-1].offset, time()
        for clock in wrong:
            while clock.counted:
                (hour, key, model), counts = clock.counted.popitem()
                moment = min(max(start_of(hour) + 1800 - clock.offset, clock.since) + offset, now)
                add(self._open.setdefault((hour, key, model), [0] * len(COUNT_NAMES)), [-count for count in counts])
                self._add((period_at(moment, HOUR), key, model), counts)
                self._moved = True

    def _next_batch(self) -> list[Batch]:
        hours = [(*row_key, counts.copy()) for row_key, counts in self._open.items()]
        return [Batch(self.writer, self._batches + 1, hours)] if hours else []

    def seal(self) -> list[Batch]:
        """Returns the batches to send. New counts accumulate in one open batch until the last is acknowledged."""
        if self._open and not any(batch.writer == self.writer for batch in self.sealed):
            self.sealed += self._next_batch()
            self._open, self._batches = {}, self._batches + 1
        return self.sealed

    def unsent(self) -> list[Batch]:
        return self.sealed + self._next_batch()

    def unsent_requests(self) -> int:
        return sum(counts[0] for batch in self.unsent() for *_, counts in batch.hours)

    def open_tokens(self) -> dict[str, Counter[str]]:
        """Returns `tokens_by_key` for the counts that are not in a sealed batch yet."""
        return tokens_by_key((*row_key, counts) for row_key, counts in self._open.items())
