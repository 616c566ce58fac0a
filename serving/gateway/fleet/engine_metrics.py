"""Reads counters from the engines' /metrics."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from serving.gateway.api.counters import SpecDecodeCounters, spec_decode_counters
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.wire.errors import UpstreamError

_PROGRESS_METRICS = (b"vllm:prompt_tokens_total", b"vllm:generation_tokens_total", b"vllm:kv_cache_usage_perc")


def _parse_progress(page: bytes) -> list[str]:
    # The parser is pure Python and takes about 0.1 s for 5,000 samples, so it gets only the lines that matter.
    text = b"\n".join(line for line in page.splitlines() if line.startswith(_PROGRESS_METRICS)).decode()
    # Samples are compared as text, because a NaN would never equal its last value.
    return [repr(sample) for family in text_string_to_metric_families(text) for sample in family.samples]


async def fetch_progress(replica: Replica, timeout: float) -> list[str]:
    """Returns the samples that change while the engine does any work, or none if they cannot be read."""
    try:
        return await asyncio.to_thread(_parse_progress, (await replica.get("/metrics", timeout)).body)
    except (UpstreamError, ValueError, IndexError):
        return []


async def fetch_spec_decode_counters(pool: Pool, timeout: float) -> SpecDecodeCounters | None:
    """Sum the speculative decoding counters for `patchbay eval`, which cannot reach an engine's /metrics."""
    try:
        responses = await asyncio.gather(*(replica.get("/metrics", timeout) for replica in pool.serving))
    except UpstreamError:
        raise pool.unavailable() from None
    return spec_decode_counters([response.body for response in responses])
