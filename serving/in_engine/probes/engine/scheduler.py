"""The scheduler's handling of KV cache blocks, on priority preemption and on each decode step."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

from serving.in_engine.fake_gpu.layers import engine_config
from serving.in_engine.probes import ProbeFinding, absent, present, probe
from serving.in_engine.versions import one_layer_kv_cache

BLOCK = 16
LONG, SHORT = range(250), range(500, 628)


def _request(name: str, tokens: range, priority: int) -> Any:
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher
    from vllm.v1.request import Request

    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request(name, list(tokens), SamplingParams(max_tokens=BLOCK), None, priority=priority, block_hasher=hasher)


def _scheduler(config: Any, blocks: int) -> Any:
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import init_none_hash
    from vllm.v1.core.sched.scheduler import Scheduler

    init_none_hash(sha256)
    config.cache_config.num_gpu_blocks = blocks
    return Scheduler(config, one_layer_kv_cache(blocks, BLOCK), SimpleNamespace(), BLOCK)


def _preempt(config: Any, blocks: int) -> tuple[int, int] | None:
    """Preempt a long prompt with an urgent one. Return its cached and computed token counts, or None if both fit."""
    scheduler = _scheduler(config, blocks)
    victim, computed = _request("victim", LONG, priority=9), 0
    for arrivals in ([victim], [_request("urgent", SHORT, priority=0)], [], []):
        for request in arrivals:
            scheduler.add_request(request)
        computed += scheduler.schedule().num_scheduled_tokens.get("victim", 0)
        if victim.num_preemptions:
            return scheduler.kv_cache_manager.get_computed_blocks(_request("again", LONG, priority=0))[1], computed
    return None


@probe("preempted-blocks", "Priority preemption leaves blocks in the prefix cache that were never computed")
def preempted_blocks() -> ProbeFinding:
    # Chunked prefill lets a second request in while the first prompt is half computed.
    options: dict[str, Any] = {"long_prefill_token_threshold": 3 * BLOCK, "max_model_len": 256, "block_size": BLOCK}
    config = engine_config(scheduling_policy="priority", enable_prefix_caching=True, **options)
    outcomes = [outcome for blocks in range(17, 25) if (outcome := _preempt(config, blocks))]
    cached, computed = max(outcomes, key=lambda outcome: outcome[0] - outcome[1])
    return (present if cached > computed else absent)(f"{cached} tokens are cached, and {computed} were computed")


@probe("decode-bookkeeping", "The scheduler visits every KV cache group for each decoded token (speed only)")
def decode_bookkeeping() -> ProbeFinding:
    scheduler = _scheduler(engine_config(enable_prefix_caching=True, block_size=BLOCK), 8)
    scheduler.add_request(request := _request("decoding", range(BLOCK + 1), priority=0))
    scheduler.schedule()
    coordinator, decoded = scheduler.kv_cache_manager.coordinator, 0
    with mock.patch.object(coordinator, "allocate_new_blocks", wraps=coordinator.allocate_new_blocks) as passes:
        for token in range(BLOCK // 2):
            request.append_output_token_ids(token)
            decoded += scheduler.schedule().total_num_scheduled_tokens
    return (present if passes.called else absent)(f"{passes.call_count} passes for {decoded} tokens inside one block")
