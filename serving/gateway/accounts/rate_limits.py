"""What is left of a key's rates and budgets."""

import functools
import math
from datetime import UTC, datetime
from time import monotonic, time

from serving.gateway.accounts.periods import DAY, MAX_CLOCK_DRIFT_SECONDS, end_of, period_at, start_of
from serving.gateway.api.errors import ApiError

_PAUSE_SECONDS = 0.5


class Rate:
    """So many a minute, of which a minute's worth may go at once. Tokens are known late, so it can fall below zero."""

    __slots__ = ("_at", "level", "limit", "unit")

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.limit = 0
        self.level, self._at = math.inf, monotonic()

    def set(self, level: float) -> None:
        """Take a store's word. It does not refill for a moment, or it would let in one that the store has not."""
        self.level, self._at = level, monotonic() + _PAUSE_SECONDS

    def left(self) -> float:
        """Brings `level` up to date."""
        level, limit = self.level, self.limit
        if (now := monotonic()) > self._at:
            level += (now - self._at) * limit / 60
            self._at = now
        self.level = level = limit if level > limit else level
        return level

    def spend(self, amount: int) -> None:
        self.level = self.left() - amount

    def header_lines(self) -> bytes:
        return _header_lines(self.unit, self.limit, self.level, (self.limit - self.level) * 60 / self.limit)

    def refusal(self) -> ApiError:
        seconds = (1 - self.level) * 60 / self.limit
        verb = "make" if self.unit == "requests" else "use"
        message = f"This key may {verb} {self.limit} {self.unit} a minute. Try again in {math.ceil(seconds)} s."
        return ApiError(429, "rate_limit_exceeded", message, retry_after=seconds)


class Budget:
    """So many tokens in each UTC day, or month. The period follows the wall clock in both directions."""

    __slots__ = (
        "_begins",
        "_carried",
        "_ends",
        "_left_behind",
        "_offset",
        "length",
        "level",
        "limit",
        "period",
        "spent",
    )

    def __init__(self, length: int) -> None:
        self.length = length
        self._begins = self._ends = self._offset = 0.0
        self.level = self.limit = self.spent = 0
        self.period = ""
        self._carried = 0
        """After the clock was set back: what is spent at the least, though the store has it in a later period."""
        self._left_behind = ("", 0)
        """The period that a step of the clock ended early, and what was spent in it."""

    def left(self) -> float:
        if not self._begins <= (now := time()) < self._ends:
            self._change_period(now)
        self.level = self.limit - self.spent
        return self.level

    def _change_period(self, now: float) -> None:
        period, offset = period_at(now, self.length), now - monotonic()
        stepped = abs(offset - self._offset) > MAX_CLOCK_DRIFT_SECONDS
        earlier, spent_earlier = self._left_behind
        if stepped and period == earlier:
            self._left_behind, self._carried, self.spent = ("", 0), 0, max(spent_earlier, self._carried)
        else:
            self._left_behind = (self.period, self.spent) if stepped else ("", 0)
            self._carried = self.spent = self.spent if stepped and period < self.period else 0
        self.period, self._offset = period, offset
        self._begins, self._ends = start_of(period), end_of(now, self.length)

    def spend(self, amount: int) -> None:
        self.left()
        self.level -= amount
        self.spent += amount
        if self._carried:
            self._carried += amount

    def set_spent(self, day: str, tokens: int) -> None:
        """Take a figure for the period around that day, if it is still the current one."""
        self.left()
        if day.startswith(self.period):
            self.spent = max(tokens, self._carried)
            self.level = self.limit - self.spent

    def seconds_to_reset(self) -> float:
        return self._ends - time()

    def header_lines(self) -> bytes:
        return _header_lines("tokens", self.limit, self.level, self._ends - time())

    @property
    def span(self) -> str:
        return "day" if self.length == DAY else "month"

    @property
    def resets_at(self) -> str:
        return f"{datetime.fromtimestamp(self._ends, UTC):%Y-%m-%dT%H:%M:%SZ}"

    def refusal(self) -> ApiError:
        message = f"This key has used its budget of {self.limit} tokens a {self.span}. It resets at {self.resets_at}."
        return ApiError(429, "budget_exceeded", message, retry_after=self.seconds_to_reset())


@functools.lru_cache(4096)
def _fixed_parts(unit: str, limit: int) -> tuple[bytes, bytes]:
    before_left = f"x-ratelimit-limit-{unit}: {limit}\r\nx-ratelimit-remaining-{unit}: "
    return before_left.encode(), f"\r\nx-ratelimit-reset-{unit}: ".encode()


def _header_lines(unit: str, limit: int, left: float, seconds_to_reset: float) -> bytes:
    before_left, before_reset = _fixed_parts(unit, limit)
    return b"%b%d%b%b\r\n" % (before_left, int(left) if left > 0 else 0, before_reset, duration(seconds_to_reset))


def duration(seconds: float) -> bytes:
    """As OpenAI's headers spell one: 20ms, 7s, 6m0s."""
    if seconds < 1:
        return b"%dms" % int(seconds * 1000 + 0.999) if seconds > 0 else b"0ms"
    return _whole_seconds(math.ceil(seconds))


@functools.lru_cache(256)
def _whole_seconds(seconds: int) -> bytes:
    minutes, rest = divmod(seconds, 60)
    if minutes >= 60:
        return b"%dh%dm%ds" % (*divmod(minutes, 60), rest)
    return b"%dm%ds" % (minutes, rest) if minutes else b"%ds" % rest
