"""Sizes the KV cache with vLLM's own planner, from the memory left on each rank."""

import re
from typing import Any

from vllm.v1.core import kv_cache_utils

from serving.in_engine import versions
from serving.in_engine.dry_load.ranks import RankResult
from serving.messages.dry_load import Problem, Stage

_GIB = 1 << 30
_OUT_OF_MEMORY = re.compile(r"KV cache is needed|No available memory|auto-fit")


def size_kv_cache(config: Any, ranks: list[RankResult], stage: Stage, gpu_memory: int | None) -> list[Problem]:
    """Fills in the stage's memory figures, and returns a problem if the model or the context does not fit."""
    config.cache_config = ranks[0].cache_config
    fullest = max(ranks, key=_used_bytes)
    stage.weights, stage.reserve = max(rank.weights or 0 for rank in ranks), fullest.reserve
    stage.work_buffers = max(ranks, key=lambda rank: rank.weights or 0).work_buffers
    stage.max_model_len = config.model_config.max_model_len
    stage.budget = _budget(config, ranks, gpu_memory)
    fixed = config.cache_config.kv_cache_memory_bytes or 0
    if stage.budget and _used_bytes(fullest) + fixed >= stage.budget:
        return [_too_large(fullest, fixed, stage.budget)]
    if not any(rank.kv_specs for rank in ranks) or not (fixed or stage.budget):
        return []
    stage.kv_bytes = _cache_bytes(config, fullest, stage.budget)
    try:
        plan, _ = _plans(config, ranks, stage.budget)
    except ValueError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        return [_too_long(str(error), stage)]
    stage.kv_tokens, _ = kv_cache_utils.get_kv_cache_capacity(config, plan)
    stage.max_model_len = config.model_config.max_model_len
    return []


def plan_for_one_rank(config: Any, rank: RankResult, gpu_memory: int | None) -> Any:
    """Returns the rank's KV cache config, or None if it needs none or has no room. `size_kv_cache` reports that."""
    try:
        return _plans(config, [rank], _budget(config, [rank], gpu_memory))[1][0] if rank.kv_specs else None
    except ValueError as error:
        if _OUT_OF_MEMORY.search(str(error)):
            return None
        raise


def _used_bytes(rank: RankResult) -> int:
    return (rank.weights or 0) + rank.reserve


def _budget(config: Any, ranks: list[RankResult], gpu_memory: int | None) -> int | None:
    """Bytes that vLLM may use. --gpu-memory-utilization applies only when vLLM sizes the KV cache itself."""
    sizes_a_cache = any(rank.kv_specs for rank in ranks) and not config.cache_config.kv_cache_memory_bytes
    utilization = versions.gpu_memory_utilization(config.cache_config) if sizes_a_cache else 1
    return gpu_memory and int(gpu_memory * utilization)


def _cache_bytes(config: Any, rank: RankResult, budget: int | None) -> int:
    return config.cache_config.kv_cache_memory_bytes or (budget or 0) - _used_bytes(rank)


def _plans(config: Any, ranks: list[RankResult], budget: int | None) -> Any:
    cache_bytes = [_cache_bytes(config, rank, budget) for rank in ranks]
    return versions.plan_kv_cache(config, [r.kv_specs for r in ranks], [r.kv_layouts for r in ranks], cache_bytes)


def _too_large(rank: RankResult, fixed_cache: int, budget: int) -> Problem:
    cache = f" and the KV cache {fixed_cache / _GIB:.1f} GiB" if fixed_cache else ""
    message = (
        f"The model does not fit. On each GPU its weights take {(rank.weights or 0) / _GIB:.1f} GiB, activations and "
        f"CUDA graphs about {rank.reserve / _GIB:.1f} GiB{cache}, and vLLM may use {budget / _GIB:.1f} GiB."
    )
    return Problem(kind="memory", message=message)


def _too_long(error_text: str, stage: Stage) -> Problem:
    needed = re.search(r"\(([\d.]+) GiB KV", error_text)
    if longest := re.search(r"maximum model length is (\d+)", error_text):
        stage.longest_context = int(longest[1])
    amount = f"{needed[1]} GiB of" if needed else "more"
    message = (
        f"The context does not fit. One request of {stage.max_model_len:,} tokens needs {amount} KV cache, "
        f"and about {(stage.kv_bytes or 0) / _GIB:.2f} GiB is left."
    )
    return Problem(kind="context", message=message)
