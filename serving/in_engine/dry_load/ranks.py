"""The ranks that a dry load visits, and what each brings back."""

from dataclasses import dataclass, field
from typing import Any

from serving.messages.dry_load import Problem


@dataclass(frozen=True)
class Place:
    """A rank, by its part of the pipeline and by whether it holds the first or the last slice of each tensor."""

    pipeline_stage: int
    first_shard: bool
    last_shard: bool


@dataclass
class Loaded:
    """`weights` is None unless the load ran to its end. `tensors` says of each whether this rank used it."""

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


def places(config: Any) -> list[Place]:
    """Ranks of one pipeline stage hold the same shapes. The last shows whether a tensor is read to its end.

    Where the experts do not divide evenly among the ranks, the first holds more, so it is loaded too.
    """
    parallel = config.parallel_config
    shards = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    uneven = bool(parallel.enable_expert_parallel and config.model_config.get_num_experts() % shards)
    ends = [(True, False)] * uneven + [(shards == 1, True)]
    return [Place(stage, *end) for stage in range(parallel.pipeline_parallel_size) for end in ends]
