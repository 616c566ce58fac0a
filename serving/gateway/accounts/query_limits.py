"""Keeps one key's usage queries from holding up other keys' queries, the ledger's writes or the event loop."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from time import monotonic

from serving.gateway.api.errors import ApiError

MAX_QUERIES_OF_A_KEY = 16
_WORKERS = 2
_SHARE_OF_TIME = 0.2
_BURST_SECONDS = 2
_MAX_WAIT_SECONDS = 10


class QueryLimits:
    """A key's queries run one at a time, and after a burst for only a share of the time."""

    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(_WORKERS)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queries: Counter[str] = Counter()
        self._rested_at: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        if self._queries[key] >= MAX_QUERIES_OF_A_KEY or self._pause(key) > _MAX_WAIT_SECONDS:
            raise self._too_many(key)
        self._queries[key] += 1
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(_MAX_WAIT_SECONDS):
                        await stack.enter_async_context(self._locks[key])
                        await asyncio.sleep(self._pause(key))
                except TimeoutError:
                    raise self._too_many(key) from None
                yield
        finally:
            self._queries[key] -= 1

    def _pause(self, key: str) -> float:
        return max(0, self._rested_at.get(key, 0) - monotonic() - _BURST_SECONDS / _SHARE_OF_TIME)

    def _too_many(self, key: str) -> ApiError:
        message = "This key has sent too many usage queries, or too large ones."
        return ApiError(429, "rate_limit_exceeded", message, retry_after=self._pause(key))

    @contextlib.asynccontextmanager
    async def worker(self, key: str) -> AsyncIterator[None]:
        async with self._workers:
            began = monotonic()
            try:
                yield
            finally:
                self._rested_at[key] = max(self._rested_at.get(key, 0), began) + (monotonic() - began) / _SHARE_OF_TIME
