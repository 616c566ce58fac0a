"""Has vLLM's own planner size the KV cache from what the ranks have left."""

import re
from typing import Any

from vllm.v1.core import kv_cache_utils

from serving.in_engine import versions
from serving.in_engine.dry_load.ranks import Loaded
from serving.messages.dry_load import Problem, Stage

_GIB = 1 << 30
_NO_ROOM = re.compile(r"KV cache is needed|No available memory|auto-fit")


def size_kv_cache(config: Any, ranks: list[Loaded], stage: Stage, card_memory: int | None) -> list[Problem]:
    """Fill in the stage's sizes, and return what does not fit."""
    config.cache_config = ranks[0].cache_config
    fullest = max(ranks, key=_taken)
    stage.weights, stage.reserve = max(rank.weights or 0 for rank in ranks), fullest.reserve
    stage.work_buffers = max(ranks, key=lambda rank: rank.weights or 0).work_buffers
    stage.max_model_len = config.model_config.max_model_len
    stage.budget = _budget(config, ranks, card_memory)
    fixed = config.cache_config.kv_cache_memory_bytes or 0
    if stage.budget and _taken(fullest) + fixed >= stage.budget:
        return [_too_large(fullest, fixed, stage.budget)]
    if not any(rank.kv_specs for rank in ranks) or not (fixed or stage.budget):
        return []
    stage.kv_bytes = _room(config, fullest, stage.budget)
    try:
        plan, _ = _plans(config, ranks, stage.budget)
    except ValueError as error:
        if not _NO_ROOM.search(str(error)):
            raise
        return [_too_long(str(error), stage)]
    stage.kv_tokens, _ = kv_cache_utils.get_kv_cache_capacity(config, plan)
    stage.max_model_len = config.model_config.max_model_len
    return []


def plan_for_one_rank(config: Any, rank: Loaded, card_memory: int | None) -> Any:
    """None if the rank has no cache, or no room for one, which `size_kv_cache` reports."""
    try:
        return _plans(config, [rank], _budget(config, [rank], card_memory))[1][0] if rank.kv_specs else None
    except ValueError as error:
        if _NO_ROOM.search(str(error)):
            return None
        raise


def _taken(rank: Loaded) -> int:
    return (rank.weights or 0) + rank.reserve


def _budget(config: Any, ranks: list[Loaded], card_memory: int | None) -> int | None:
    """vLLM applies its share of the card only when it has a cache to size."""
    sizes_a_cache = any(rank.kv_specs for rank in ranks) and not config.cache_config.kv_cache_memory_bytes
    return card_memory and int(
        card_memory * (versions.gpu_memory_utilization(config.cache_config) if sizes_a_cache else 1)
    )


def _room(config: Any, rank: Loaded, budget: int | None) -> int:
    return config.cache_config.kv_cache_memory_bytes or (budget or 0) - _taken(rank)


def _plans(config: Any, ranks: list[Loaded], budget: int | None) -> Any:
    room = [_room(config, rank, budget) for rank in ranks]
    return versions.plan_kv_cache(config, [r.kv_specs for r in ranks], [r.kv_layouts for r in ranks], room)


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
