"""Has vLLM's own planner size the KV cache from what the ranks have left."""

import re
from typing import Any

from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.core import register_all_kvcache_specs, resolve_kv_cache_layout

from serving.in_engine.dry_load.messages import Problem, Stage
from serving.in_engine.dry_load.rank import Loaded

_GIB = 1 << 30


def size_kv_cache(config: Any, ranks: list[Loaded], stage: Stage, card_memory: int | None) -> list[Problem]:
    """Fill in the stage's sizes, and return what does not fit."""
    cache = config.cache_config = ranks[0].cache_config
    taken = [(rank.weights or 0) + rank.reserve for rank in ranks]
    fullest = ranks[taken.index(max(taken))]
    stage.weights, stage.reserve = max(rank.weights or 0 for rank in ranks), fullest.reserve
    stage.max_model_len = config.model_config.max_model_len
    specs, fixed = [rank.kv_specs for rank in ranks], cache.kv_cache_memory_bytes or 0
    if card_memory:
        # vLLM applies its share of the card only when it has a cache to size.
        share = cache.gpu_memory_utilization if any(specs) and not fixed else 1
        stage.budget = int(card_memory * share)
        if max(taken) + fixed >= stage.budget:
            return [_too_large(fullest, fixed, stage.budget)]
    if not any(specs) or not (fixed or stage.budget):
        return []
    room = [fixed or (stage.budget or 0) - size for size in taken]
    stage.kv_bytes = min(room)
    register_all_kvcache_specs(config)
    resolve_kv_cache_layout(config, [r.kv_layouts for r in ranks], [spec for rank in specs for spec in rank.values()])
    try:
        plans = kv_cache_utils.get_kv_cache_configs(config, specs, room)
    except ValueError as error:
        if not re.search(r"KV cache is needed|No available memory|auto-fit", str(error)):
            raise
        return [_too_long(str(error), stage)]
    plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
    stage.kv_tokens, _ = kv_cache_utils.get_kv_cache_capacity(config, plan)
    stage.max_model_len = config.model_config.max_model_len
    return []


def _too_large(rank: Loaded, fixed_cache: int, budget: int) -> Problem:
    cache = f" and the KV cache {fixed_cache / _GIB:.1f} GiB" if fixed_cache else ""
    message = (
        f"The model does not fit. On each GPU its weights take {(rank.weights or 0) / _GIB:.1f} GiB, activations and "
        f"CUDA graphs about {rank.reserve / _GIB:.1f} GiB{cache}, and vLLM may use {budget / _GIB:.1f} GiB."
    )
    return Problem(kind="memory", message=message)


def _too_long(refusal: str, stage: Stage) -> Problem:
    needed = re.search(r"\(([\d.]+) GiB KV", refusal)
    if longest := re.search(r"maximum model length is (\d+)", refusal):
        stage.longest_context = int(longest[1])
    amount = f"{needed[1]} GiB of" if needed else "more"
    message = (
        f"The context does not fit. One request of {stage.max_model_len:,} tokens needs {amount} KV cache, "
        f"and about {(stage.kv_bytes or 0) / _GIB:.2f} GiB is left."
    )
    return Problem(kind="context", message=message)
