"""Limits the time that callers can make the gateway spend on computing a report."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Generic, TypeVar

_PAUSE_PER_SECOND_OF_WORK = 4
_MAX_PAUSE_SECONDS = 3

T = TypeVar("T")


class Throttle(Generic[T]):
    """Computes one result at a time, with a pause after each. Callers that arrive meanwhile share the next result.

    Unlike a cache, it gives no caller a result that was begun before the call.
    """

    def __init__(self, min_pause: float = 0) -> None:
        self._min_pause = min_pause
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None
        self._paused_until = 0.0

    async def run(self, compute: Callable[[], Awaitable[T]]) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._compute_in_turn(compute))
        return await asyncio.shield(self._next)

    async def _compute_in_turn(self, compute: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            await asyncio.sleep(self._paused_until - monotonic())
            self._next, started = None, monotonic()
            try:
                return await compute()
            finally:
                pause = min(_PAUSE_PER_SECOND_OF_WORK * (monotonic() - started), _MAX_PAUSE_SECONDS)
                self._paused_until = monotonic() + max(pause, self._min_pause)
