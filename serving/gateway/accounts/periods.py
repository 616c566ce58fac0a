"""UTC periods, named by prefixes of an ISO timestamp: 2027-01, 2027-01-1, 2027-01-15 and 2027-01-15T09.

A store adds each count to all four, so a year's usage is read from a few dozen totals.
"""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

MONTH, TEN_DAYS, DAY, HOUR = LENGTHS = (7, 9, 10, 13)
MAX_CLOCK_DRIFT_SECONDS = 60
"""A larger change in the offset between wall time and monotonic time counts as a clock step."""

_DAY = timedelta(days=1)


def period_at(moment: float, length: int) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()[:length]


def start_of(period: str) -> float:
    """Returns the Unix time at which a month, a day or an hour starts."""
    return datetime.fromisoformat(period + "0000-01-01T00:00Z"[len(period) :]).timestamp()


def _last_day(day: date, length: int) -> date:
    while (day + _DAY).isoformat()[:length] == day.isoformat()[:length]:
        day += _DAY
    return day


def end_of(moment: float, length: int) -> float:
    """Returns the Unix time at which the period containing `moment` ends."""
    if length == HOUR:
        return (moment // 3600 + 1) * 3600
    day = _last_day(datetime.fromtimestamp(moment, UTC).date(), length) + _DAY
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def cover(first: date, last: date, coarsest: int) -> Iterator[str]:
    """Yield the fewest periods that cover these days exactly, none longer than `coarsest`."""
    while first <= last:
        if coarsest == HOUR:
            yield from (f"{first}T{hour:02}" for hour in range(24))
            first += _DAY
            continue
        name, before = first.isoformat(), (first - _DAY).isoformat()
        whole = (n for n in (MONTH, TEN_DAYS) if n >= coarsest and name[:n] != before[:n])
        length = next((n for n in whole if _last_day(first, n) <= last), DAY)
        yield name[:length]
        first = _last_day(first, length) + _DAY
