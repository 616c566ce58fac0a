"""Keeps one key's usage queries from holding up other keys' queries, the ledger's writes or the event loop."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from time import monotonic

from serving.gateway.api.refusals import Refusal

MAX_QUERIES_OF_A_KEY = 16
_WORKERS = 2
_SHARE_OF_TIME = 0.2
_BURST_SECONDS = 1


class QueryLimits:
    """A key's queries run one at a time, and after a burst for only a share of the time."""

    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(_WORKERS)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queries: Counter[str] = Counter()
        self._rested_at: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        if self._queries[key] >= MAX_QUERIES_OF_A_KEY:
            message = f"This key may have {MAX_QUERIES_OF_A_KEY} usage queries in progress at once."
            raise Refusal(429, "rate_limit_exceeded", message, retry_after=1)
        self._queries[key] += 1
        try:
            async with self._locks[key]:
                await asyncio.sleep(max(0, self._rested_at.get(key, 0) - monotonic() - _BURST_SECONDS / _SHARE_OF_TIME))
                yield
        finally:
            self._queries[key] -= 1

    @contextlib.asynccontextmanager
    async def worker(self, key: str) -> AsyncIterator[None]:
        async with self._workers:
            began = monotonic()
            try:
                yield
            finally:
                self._rested_at[key] = max(self._rested_at.get(key, 0), began) + (monotonic() - began) / _SHARE_OF_TIME
