"""Reads counters from the /metrics of a pool's engines."""

import asyncio

from serving.gateway.api.counters import SpecDecodeCounters, spec_decode_counters
from serving.gateway.fleet.pool import Pool
from serving.gateway.wire.errors import UpstreamError


async def fetch_spec_decode_counters(pool: Pool, timeout: float) -> SpecDecodeCounters | None:
    """For `patchbay eval`, since clients cannot reach an engine's /metrics."""
    try:
        replies = await asyncio.gather(*(replica.get("/metrics", timeout) for replica in pool.serving))
    except UpstreamError:
        raise pool.unavailable() from None
    return spec_decode_counters([reply.body for reply in replies])
