"""Timeouts, including one that is cheap enough to reset on every chunk."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from time import monotonic


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """Wait until the event is set or the timeout expires, then clear it. Returns whether it was set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    happened = event.is_set()
    event.clear()
    return happened


class Deadline:
    """A resettable timeout. Extending it only stores the new time, and the timer reschedules itself when it fires."""

    __slots__ = ("_callback", "_due", "_timer", "_timer_due")

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._due = self._timer_due = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float) -> None:
        self._due = monotonic() + seconds
        if self._due < self._timer_due:
            self._arm()

    def clear(self) -> None:
        self._due = math.inf

    def close(self) -> None:
        """Clear it and drop the timer, which would keep the callback's owner in memory."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._due, self._timer_due = None, math.inf, math.inf

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._due
        self._timer = asyncio.get_running_loop().call_later(max(self._due - monotonic(), 0.001), self._fire)

    def _fire(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._due <= monotonic():
            self._due = math.inf
            self._callback()
        elif self._due < math.inf:
            self._arm()
