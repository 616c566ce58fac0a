"""An expert layer in at most four launches: sort, up with its activation, down, and sum. The host never waits."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.layout import TILE, Projection
from serving.plugins.hopper.runtime import Kernel, compile_kernel
from serving.plugins.hopper.schedules import Schedule
from serving.plugins.hopper.tiling import Activation, Tiling

MOST_EXPERTS = _ROUTE_THREADS = 1024
_COMBINE_THREADS = 128
_PAIRS_PER_ROUTE_BLOCK = 2048
_MOST_ROUTE_BLOCKS = 32


@dataclass(frozen=True)
class Experts:
    """One rank's experts. `expert_map` is int32 [global expert], and gives the local number or -1."""

    up: Projection
    down: Projection
    activation: Activation
    expert_map: Tensor | None = None

    def __post_init__(self) -> None:
        if len(self.up.weights) > MOST_EXPERTS:
            raise ValueError(f"The Hopper kernels take at most {MOST_EXPERTS} experts on a rank.")

    @property
    def global_count(self) -> int:
        return len(self.up.weights if self.expert_map is None else self.expert_map)


@dataclass(frozen=True)
class _Routing:
    ids: Tensor
    most_tiles: int
    sorted_pairs: Tensor | None = None
    tiles: Tensor | None = None
    tile_count: Tensor | None = None


@cache
def _kernel(device: int, name: str, threads: int) -> Kernel:
    return Kernel(name, threads)


@cache
def _matmul_kernel(device: int, tiling: Tiling, activation: Activation) -> Kernel:
    return Kernel("matmul", tiling.threads, tiling.preamble(activation), tiling.shared_bytes(activation))


def compile_matmuls(matmuls: Iterable[tuple[Tiling, Activation]]) -> None:
    """Side by side, since each takes up to two seconds."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda pair: compile_kernel("matmul", pair[0].preamble(pair[1])), matmuls))


def load_kernels(schedules: Iterable[Schedule], activation: Activation) -> None:
    """Onto the current device, so that no batch waits for the compiler."""
    device = torch.cuda.current_device()
    matmuls = {pair for s in schedules for pair in ((s.up, activation), (s.down, Activation.NONE))}
    compile_matmuls(matmuls)
    for tiling, applied in matmuls:
        _matmul_kernel(device, tiling, applied)
    _kernel(device, "route", _ROUTE_THREADS)
    _kernel(device, "combine", _COMBINE_THREADS)


def run_experts(
    experts: Experts, schedule: Schedule, hidden: Tensor, ids: Tensor, router_weights: Tensor | None, output: Tensor
) -> None:
    """Fill `output` with each token's sum over its experts on this rank. An id of -1 chooses none.

    `router_weights` is None where the caller has applied them to `hidden`.
    """
    (tokens, top_k), size = ids.shape, experts.up.weights.shape[2] * TILE
    for tensor in (hidden, output):
        if tensor.shape != (tokens, size) or tensor.dtype != torch.bfloat16 or not tensor.is_contiguous():
            raise ValueError(f"Expected contiguous BF16 of shape {(tokens, size)}, not {tensor.dtype} {tensor.shape}.")
    if not tokens:
        return
    ids = ids.contiguous()
    router_weights = None if router_weights is None else router_weights.float().contiguous()
    activated = hidden.new_empty(ids.numel(), experts.down.weights.shape[2] * TILE)
    by_pair = hidden.new_empty(ids.numel(), size)

    routing = _route(experts, ids, schedule.up) if schedule.sort else _Routing(ids, ids.numel())
    _project(experts, experts.up, experts.activation, schedule.up, routing, hidden, activated)
    _project(experts, experts.down, Activation.NONE, schedule.down, routing, activated, by_pair)
    groups = size // 8
    _kernel(hidden.device.index, "combine", _COMBINE_THREADS).launch(
        (tokens, -(-groups // _COMBINE_THREADS)),
        *_choices(experts, ids),
        *(by_pair, router_weights, output, top_k, groups),
    )


def _choices(experts: Experts, ids: Tensor) -> tuple[Tensor | int | None, ...]:
    """Every kernel's first arguments."""
    return ids, experts.expert_map, {torch.int32: 1, torch.uint32: 1, torch.int64: 2}[ids.dtype], experts.global_count


def _route(experts: Experts, ids: Tensor, tiling: Tiling) -> _Routing:
    pairs = ids.numel()
    most_tiles = min(pairs, pairs // tiling.tokens + len(experts.up.weights))
    buffers = (ids.new_empty(shape, dtype=torch.int32) for shape in ((pairs,), (most_tiles, 4), (1,)))
    routing = _Routing(ids, most_tiles, *buffers)
    _kernel(ids.device.index, "route", _ROUTE_THREADS).launch(
        (min(_MOST_ROUTE_BLOCKS, -(-pairs // _PAIRS_PER_ROUTE_BLOCK)), 1),
        *_choices(experts, ids),
        *(routing.sorted_pairs, routing.tiles, routing.tile_count, pairs, tiling.tokens, tiling.width_step),
    )
    return routing


def _project(
    experts: Experts,
    projection: Projection,
    activation: Activation,
    tiling: Tiling,
    routing: _Routing,
    source: Tensor,
    target: Tensor,
) -> None:
    _, slabs, chunks, _ = projection.weights.shape
    pairs = routing.ids.numel()
    resident = torch.cuda.get_device_properties(source.device).multi_processor_count * tiling.blocks_per_sm
    _matmul_kernel(source.device.index, tiling, activation).launch(
        (min(resident, routing.most_tiles * -(-slabs // tiling.slabs)), 1),
        *_choices(experts, routing.ids),
        *(source, projection.weights, projection.global_scales, target),
        *(routing.sorted_pairs, routing.tiles, routing.tile_count, pairs, pairs // len(source), slabs, chunks),
    )
