"""Rate-limits usage queries, so that one key's cannot delay other keys', the ledger's writes or the event loop."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from time import monotonic

from serving.gateway.api.errors import ApiError

MAX_QUERIES_PER_KEY = 16
_WORKERS = 2
_DUTY_CYCLE = 0.2
_BURST_SECONDS = 2
_MAX_WAIT_SECONDS = 10


class QueryLimits:
    """Runs each key's queries one at a time and, after a burst, for only a fraction of the time."""

    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(_WORKERS)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queries: Counter[str] = Counter()
        self._cooldown_ends: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def admit(self, key: str) -> AsyncIterator[None]:
        """Wait until the key may run a query, or raise a 429."""
        if self._queries[key] >= MAX_QUERIES_PER_KEY or self._delay(key) > _MAX_WAIT_SECONDS:
            raise self._too_many(key)
        self._queries[key] += 1
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(_MAX_WAIT_SECONDS):
                        await stack.enter_async_context(self._locks[key])
                        await asyncio.sleep(self._delay(key))
                except TimeoutError:
                    raise self._too_many(key) from None
                yield
        finally:
            self._queries[key] -= 1

    def _delay(self, key: str) -> float:
        return max(0, self._cooldown_ends.get(key, 0) - monotonic() - _BURST_SECONDS / _DUTY_CYCLE)

    def _too_many(self, key: str) -> ApiError:
        message = "This key has sent too many usage queries, or too large ones."
        return ApiError(429, "rate_limit_exceeded", message, retry_after=self._delay(key))

    @contextlib.asynccontextmanager
    async def worker(self, key: str) -> AsyncIterator[None]:
        """Hold one of the shared workers, and charge the time to the key."""
        async with self._workers:
            started = monotonic()
            try:
                yield
            finally:
                self._cooldown_ends[key] = (
                    max(self._cooldown_ends.get(key, 0), started) + (monotonic() - started) / _DUTY_CYCLE
                )
