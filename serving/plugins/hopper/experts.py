"""An expert layer in tiles: sort, up with its activation, down, and sum. The host never waits."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.layout import TILE, Projection
from serving.plugins.hopper.runtime import Variant, compile_variants, multiprocessors
from serving.plugins.hopper.schedules import Schedule
from serving.plugins.hopper.tiling import Activation, Tiling, defines

MOST_EXPERTS = _ROUTE_THREADS = 1024
_COMBINE_THREADS = 128
_QUANTIZED_ROWS = 4
_PAIRS_PER_ROUTE_BLOCK = 1024
_MOST_ROUTE_BLOCKS = 32
_ROUTE, _COMBINE = Variant("route", _ROUTE_THREADS), Variant("combine", _COMBINE_THREADS)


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

    def choices(self, ids: Tensor) -> tuple[Tensor | int | None, ...]:
        """The first arguments of each kernel that reads the router's choices."""
        return ids, self.expert_map, {torch.int32: 1, torch.uint32: 1, torch.int64: 2}[ids.dtype], self.global_count

    def check_batch(self, tokens: int, *tensors: Tensor) -> None:
        shape = (tokens, self.up.weights.shape[2] * TILE)
        for tensor in tensors:
            if tensor.shape != shape or tensor.dtype != torch.bfloat16 or not tensor.is_contiguous():
                raise ValueError(f"Expected contiguous BF16 of shape {shape}, not {tensor.dtype} {tensor.shape}.")


@dataclass(frozen=True)
class _Routing:
    ids: Tensor
    most_tiles: int
    sorted_pairs: Tensor
    tiles: Tensor
    counts: Tensor


@cache
def _matmul(tiling: Tiling, activation: Activation) -> Variant:
    name = "both" if tiling.both else "matmul"
    return Variant(name, tiling.threads, tiling.preamble(activation), tiling.shared_bytes(activation))


@cache
def quantizer(columns: int) -> Variant:
    return Variant("quantize", 32 * _QUANTIZED_ROWS, defines(COLUMNS=columns))


def variants(schedules: Iterable[Schedule], activation: Activation) -> set[Variant]:
    """What the schedules launch. Those in FP8 also need the `quantizer` of each projection's columns."""
    matmuls = [pair for s in schedules for pair in ((s.up, activation), (s.down, Activation.NONE))[: 2 - s.up.both]]
    return {_ROUTE, _COMBINE, *(_matmul(*pair) for pair in matmuls)}


def compile_matmuls(matmuls: Iterable[tuple[Tiling, Activation]]) -> None:
    compile_variants(_matmul(*pair) for pair in matmuls)


def run_experts(
    experts: Experts, schedule: Schedule, hidden: Tensor, ids: Tensor, router_weights: Tensor | None, output: Tensor
) -> None:
    """Fill `output` with each token's sum over its experts on this rank. An id of -1 chooses none.

    `router_weights` is None where the caller has applied them to `hidden`.
    """
    tokens, top_k = ids.shape
    experts.check_batch(tokens, hidden, output)
    if not tokens:
        return
    ids = ids.contiguous()
    factors = None if router_weights is None else router_weights.float().contiguous()
    activated = hidden.new_empty(ids.numel(), experts.down.weights.shape[2] * TILE)
    by_pair = hidden.new_empty(ids.numel(), hidden.shape[1])

    routing = _route(experts, ids, schedule.up)
    if schedule.up.both:
        _project_both(experts, schedule.up, routing, hidden, activated, by_pair)
    else:
        source, scales = _quantize(hidden, None) if schedule.up.fp8 else (hidden, None)
        _project(experts.up, experts.activation, schedule.up, routing, source, scales, activated)
        source, factors = _quantize(activated, factors) if schedule.down.fp8 else (activated, factors)
        _project(experts.down, Activation.NONE, schedule.down, routing, source, None, by_pair)
    groups = hidden.shape[1] // 8
    grid = (tokens, -(-groups // _COMBINE_THREADS))
    _COMBINE.launch(grid, *experts.choices(ids), by_pair, factors, output, top_k, groups)


def _route(experts: Experts, ids: Tensor, tiling: Tiling) -> _Routing:
    pairs = ids.numel()
    most_tiles = min(pairs, pairs // tiling.tokens + len(experts.up.weights))
    buffers = (ids.new_empty(shape, dtype=torch.int32) for shape in ((pairs,), (most_tiles, 4), (2,)))
    routing = _Routing(ids, most_tiles, *buffers)
    _ROUTE.launch(
        (min(_MOST_ROUTE_BLOCKS, -(-pairs // _PAIRS_PER_ROUTE_BLOCK)), 1),
        *experts.choices(ids),
        *(routing.sorted_pairs, routing.tiles, routing.counts, pairs, tiling.tokens, tiling.width_step),
    )
    return routing


def _quantize(source: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows in E4M3, and their scales times the factors."""
    rows, columns = source.shape
    rounded, scales = torch.empty_like(source, dtype=torch.uint8), source.new_empty(rows, dtype=torch.float32)
    quantizer(columns).launch((-(-rows // _QUANTIZED_ROWS), 1), source, factors, rounded, scales, rows)
    return rounded, scales


def _grid(tiling: Tiling, routing: _Routing, *projections: Projection) -> tuple[int, int]:
    items = routing.most_tiles * sum(-(-each.weights.shape[1] // tiling.slabs) for each in projections)
    return min(multiprocessors() * tiling.blocks_per_sm, items), 1


def _project(
    projection: Projection,
    activation: Activation,
    tiling: Tiling,
    routing: _Routing,
    source: Tensor,
    source_scales: Tensor | None,
    target: Tensor,
) -> None:
    _matmul(tiling, activation).launch(
        _grid(tiling, routing, projection),
        *(source, *projection.operands(target), source_scales),
        *(routing.sorted_pairs, routing.tiles, routing.counts, routing.ids.numel() // len(source)),
    )


def _project_both(
    experts: Experts, tiling: Tiling, routing: _Routing, hidden: Tensor, activated: Tensor, by_pair: Tensor
) -> None:
    _matmul(tiling, experts.activation).launch(
        _grid(tiling, routing, experts.up, experts.down),
        *(hidden, *experts.up.operands(activated), *experts.down.operands(by_pair)),
        *(routing.sorted_pairs, routing.tiles, routing.counts, routing.ids.shape[1]),
    )
