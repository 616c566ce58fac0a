"""Reads counters from the engines' /metrics."""

import asyncio

from prometheus_client.samples import Sample

from serving.gateway.api.counters import SpecDecodeCounters, parse_samples, spec_decode_counters
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.wire.errors import UpstreamError

_PROGRESS_METRICS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:kv_cache_usage_perc")


async def fetch_progress(replica: Replica, timeout: float) -> list[Sample]:
    """Returns the samples that change while the engine does any work, or none if they cannot be read."""
    try:
        response = await replica.get("/metrics", timeout)
    except UpstreamError:
        return []
    return list(parse_samples(response.body, _PROGRESS_METRICS))


async def fetch_spec_decode_counters(pool: Pool, timeout: float) -> SpecDecodeCounters | None:
    """Sum the speculative decoding counters for `patchbay eval`, which cannot reach an engine's /metrics."""
    try:
        responses = await asyncio.gather(*(replica.get("/metrics", timeout) for replica in pool.serving))
    except UpstreamError:
        raise pool.unavailable() from None
    return spec_decode_counters([response.body for response in responses])
