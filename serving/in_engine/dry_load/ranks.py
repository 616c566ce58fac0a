"""Selects the ranks to load, and defines what each returns."""

from dataclasses import dataclass, field
from typing import Any

from serving.messages.dry_load import Problem


@dataclass(frozen=True)
class RankPosition:
    """A rank, identified by its pipeline stage and whether it holds the first or last shard of each tensor."""

    pipeline_stage: int
    first_shard: bool
    last_shard: bool


@dataclass
class RankResult:
    """One rank's result. `weights` is None unless the load finished. `tensors` says which ones the rank used."""

    problems: list[Problem] = field(default_factory=list)
    backends: dict[str, list[str]] = field(default_factory=dict)
    tensors: dict[str, bool] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    weights: int | None = None
    reserve: int = 0
    kv_specs: dict[str, Any] = field(default_factory=dict)
    kv_layouts: Any = None
    cache_config: Any = None
    work_buffers: int = 0


def ranks_to_load(config: Any) -> list[RankPosition]:
    """Returns the ranks to load: the last of each pipeline stage, which shows whether tensors are read to the end.

    The other ranks of a stage have the same shapes. The exception is experts that do not divide evenly: the first rank
    then holds more, so it is loaded too.
    """
    parallel = config.parallel_config
    shards = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    uneven = bool(parallel.enable_expert_parallel and config.model_config.get_num_experts() % shards)
    ends = [(True, False)] * uneven + [(shards == 1, True)]
    return [RankPosition(stage, *end) for stage in range(parallel.pipeline_parallel_size) for end in ends]
