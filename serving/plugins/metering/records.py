"""Token counts by usage id, for running and recently finished requests."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from typing import TypedDict

from serving.plugins.metering.meter import Meter

MAX_FINISHED = 100_000
MAX_AGE_SECONDS = 900.0
MAX_UNKNOWN_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.02


class MeteredUsage(TypedDict):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    final: bool


def usage_of(meter: Meter) -> MeteredUsage:
    return MeteredUsage(
        prompt_tokens=meter.prompt_tokens,
        output_tokens=meter.output_tokens,
        cached_tokens=meter.cached_tokens,
        final=meter.final.is_set(),
    )


class UsageRecords:
    def __init__(self) -> None:
        self._running: dict[str, Meter] = {}
        self._finished: OrderedDict[str, tuple[float, MeteredUsage]] = OrderedDict()

    def __contains__(self, usage_id: str) -> bool:
        return usage_id in self._running or usage_id in self._finished

    def start(self, usage_id: str, meter: Meter) -> None:
        self._running[usage_id] = meter

    def finish(self, usage_id: str) -> None:
        meter, now = self._running.pop(usage_id), time.monotonic()
        meter.final.set()
        self._finished[usage_id] = now, usage_of(meter)
        while len(self._finished) > MAX_FINISHED or next(iter(self._finished.values()))[0] < now - MAX_AGE_SECONDS:
            self._finished.popitem(last=False)

    async def find(self, usage_id: str, wait: float) -> MeteredUsage | None:
        """Returns the counts as soon as they are final, or after `wait` seconds. None if the id is unknown."""
        started = time.monotonic()
        # The usage query can arrive before its request, which uses another connection.
        while usage_id not in self:
            if time.monotonic() - started >= min(wait, MAX_UNKNOWN_WAIT_SECONDS):
                return None
            await asyncio.sleep(_POLL_SECONDS)
        if (meter := self._running.get(usage_id)) is None:
            return self._finished[usage_id][1]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(meter.final.wait(), started + wait - time.monotonic())
        return usage_of(meter)
