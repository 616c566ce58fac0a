"""Per-minute rate limits, token budgets, and their x-ratelimit headers."""

import functools
import math
from datetime import UTC, datetime
from time import monotonic, time

from serving.gateway.accounts.periods import DAY, MAX_CLOCK_DRIFT_SECONDS, end_of, period_at, start_of
from serving.gateway.api.errors import ApiError

_REFILL_DELAY_SECONDS = 0.5


class RateLimit:
    """A token bucket that holds one minute's limit. Usage is charged afterwards, so the level can go negative."""

    __slots__ = ("_updated_at", "level", "limit", "unit")

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.limit = 0
        self.level, self._updated_at = math.inf, monotonic()

    def set(self, level: float) -> None:
        """Set the level from the store.

        Refilling pauses briefly, or it could admit a request that the store did not.
        """
        self.level, self._updated_at = level, monotonic() + _REFILL_DELAY_SECONDS

    def left(self) -> float:
        """Refill the bucket and return its level."""
        level, limit = self.level, self.limit
        if (now := monotonic()) > self._updated_at:
            level += (now - self._updated_at) * limit / 60
            self._updated_at = now
        self.level = level = limit if level > limit else level
        return level

    def spend(self, amount: int) -> None:
        self.level = self.left() - amount

    def header_lines(self) -> bytes:
        return _header_lines(self.unit, self.limit, self.level, (self.limit - self.level) * 60 / self.limit)

    def error(self) -> ApiError:
        seconds = (1 - self.level) * 60 / self.limit
        verb = "make" if self.unit == "requests" else "use"
        message = f"This key may {verb} {self.limit} {self.unit} a minute. Try again in {math.ceil(seconds)} s."
        return ApiError(429, "rate_limit_exceeded", message, retry_after=seconds)


class Budget:
    """A token limit for each UTC day or month. The period follows the wall clock in both directions."""

    __slots__ = (
        "_carried",
        "_ends",
        "_interrupted",
        "_offset",
        "_starts",
        "length",
        "level",
        "limit",
        "period",
        "spent",
    )

    def __init__(self, length: int) -> None:
        self.length = length
        self._starts = self._ends = self._offset = 0.0
        self.level = self.limit = self.spent = 0
        self.period = ""
        self._carried = 0
        """After the clock is set back: a lower bound on `spent`, for usage that the store has in a later period."""
        self._interrupted = ("", 0)
        """The period that a clock step ended early, and the tokens spent in it."""

    def left(self) -> float:
        if not self._starts <= (now := time()) < self._ends:
            self._change_period(now)
        self.level = self.limit - self.spent
        return self.level

    def _change_period(self, now: float) -> None:
        period, offset = period_at(now, self.length), now - monotonic()
        stepped = abs(offset - self._offset) > MAX_CLOCK_DRIFT_SECONDS
        earlier, spent_earlier = self._interrupted
        if stepped and period == earlier:
            self._interrupted, self._carried, self.spent = ("", 0), 0, max(spent_earlier, self._carried)
        else:
            self._interrupted = (self.period, self.spent) if stepped else ("", 0)
            self._carried = self.spent = self.spent if stepped and period < self.period else 0
        self.period, self._offset = period, offset
        self._starts, self._ends = start_of(period), end_of(now, self.length)

    def spend(self, amount: int) -> None:
        self.left()
        self.level -= amount
        self.spent += amount
        if self._carried:
            self._carried += amount

    def set_spent(self, day: str, tokens: int) -> None:
        """Set the tokens spent, if the period that contains `day` is still the current one."""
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

    def error(self) -> ApiError:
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
    """Format a duration as OpenAI's headers do: 20ms, 7s, 6m0s."""
    if seconds < 1:
        return b"%dms" % int(seconds * 1000 + 0.999) if seconds > 0 else b"0ms"
    return _whole_seconds(math.ceil(seconds))


@functools.lru_cache(256)
def _whole_seconds(seconds: int) -> bytes:
    minutes, rest = divmod(seconds, 60)
    if minutes >= 60:
        return b"%dh%dm%ds" % (*divmod(minutes, 60), rest)
    return b"%dm%ds" % (minutes, rest) if minutes else b"%ds" % rest
