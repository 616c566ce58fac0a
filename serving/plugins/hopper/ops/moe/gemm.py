"""An MoE layer as grouped GEMMs: sort, up projection with activation, down projection and sum. No host sync."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel, num_sms
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling
from serving.plugins.hopper.ops.moe.weights import MAX_EXPERTS, ExpertWeights, Projection
from serving.plugins.hopper.ops.sizes import cdiv

_SUM_THREADS = 128
_QUANTIZE_BLOCK_ROWS = 4
_PAIRS_PER_SORT_BLOCK = 1024
_MAX_SORT_BLOCKS = 32
# The sort has one thread per expert.
_SORT, _SUM = Kernel("moe_sort", MAX_EXPERTS), Kernel("moe_sum", _SUM_THREADS)


class _SortedPairs(NamedTuple):
    """int32 [pairs], [max_tiles, 4] and [2], as defined in cuda/moe/routing.cuh."""

    pairs: Tensor
    tiles: Tensor
    counts: Tensor


@cache
def gemm_kernel(tiling: Tiling, activation: Activation) -> Kernel:
    name = "moe_gemm_fused" if tiling.fuse_up_down else "moe_gemm"
    return Kernel(name, tiling.threads, tiling.preamble(activation), tiling.shared_bytes(activation))


@cache
def quantize_kernel(columns: int) -> Kernel:
    return Kernel("fp8_quantize", 32 * _QUANTIZE_BLOCK_ROWS, defines(COLUMNS=columns))


def kernels(configs: Iterable[GemmConfig], activation: Activation) -> set[Kernel]:
    """What `run` launches with these configs. FP8 configs also need a `quantize_kernel` for each projection."""
    needed = {_SORT, _SUM}
    for config in configs:
        needed.add(gemm_kernel(config.up, activation))
        if not config.up.fuse_up_down:
            needed.add(gemm_kernel(config.down, Activation.NONE))
    return needed


def run(
    experts: ExpertWeights,
    config: GemmConfig,
    hidden: Tensor,
    ids: Tensor,
    router_weights: Tensor | None,
    output: Tensor,
) -> None:
    """Fills `output` with each token's weighted sum over its experts on this rank.

    hidden, output: BF16 [tokens, hidden_size]
    ids: int32, uint32 or int64 [tokens, top_k], global expert ids. -1 selects none
    router_weights: float [tokens, top_k], or None if the caller has applied them to `hidden`
    """
    tokens, top_k = ids.shape
    experts.check_batch(tokens, hidden, output)
    if not tokens:
        return
    ids = ids.contiguous()
    factors = None if router_weights is None else router_weights.float().contiguous()
    activated = hidden.new_empty(ids.numel(), experts.down.columns)
    expert_outputs = hidden.new_empty(ids.numel(), hidden.shape[1])

    order = _sort(experts, ids, config.up)
    if config.up.fuse_up_down:
        _fused_gemm(experts, config.up, order, top_k, hidden, activated, expert_outputs)
    else:
        source, scales = _quantize(hidden, None) if config.up.fp8 else (hidden, None)
        _gemm(experts.up, experts.activation, config.up, order, source, scales, activated)
        source, factors = _quantize(activated, factors) if config.down.fp8 else (activated, factors)
        _gemm(experts.down, Activation.NONE, config.down, order, source, None, expert_outputs)
    row_vectors = hidden.shape[1] // 8
    _SUM.launch(
        (tokens, cdiv(row_vectors, _SUM_THREADS)),
        expert_outputs=expert_outputs,
        router_weights=factors,
        output=output,
        top_k=top_k,
        row_vectors=row_vectors,
        **experts.id_arguments(ids),
    )


def _sort(experts: ExpertWeights, ids: Tensor, tiling: Tiling) -> _SortedPairs:
    pairs = ids.numel()
    max_tiles = min(pairs, pairs // tiling.tokens + experts.local_count)
    order = _SortedPairs(*(ids.new_empty(shape, dtype=torch.int32) for shape in ((pairs,), (max_tiles, 4), (2,))))
    _SORT.launch(
        (min(_MAX_SORT_BLOCKS, cdiv(pairs, _PAIRS_PER_SORT_BLOCK)), 1),
        sorted_pairs=order.pairs,
        tiles=order.tiles,
        counts=order.counts,
        pairs=pairs,
        tile_tokens=tiling.tokens,
        width_step=tiling.width_step,
        **experts.id_arguments(ids),
    )
    return order


def _quantize(source: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the rows in E4M3, as uint8, and their float32 scales times `factors`."""
    rows, columns = source.shape
    output, scales = torch.empty_like(source, dtype=torch.uint8), source.new_empty(rows, dtype=torch.float32)
    grid = (cdiv(rows, _QUANTIZE_BLOCK_ROWS), 1)
    quantize_kernel(columns).launch(grid, input=source, factors=factors, output=output, scales=scales, rows=rows)
    return output, scales


def _grid(tiling: Tiling, order: _SortedPairs, *projections: Projection) -> tuple[int, int]:
    items = order.tiles.shape[0] * sum(cdiv(projection.slabs, tiling.slabs) for projection in projections)
    return min(num_sms() * tiling.blocks_per_sm, items), 1


def _gemm(
    projection: Projection,
    activation: Activation,
    tiling: Tiling,
    order: _SortedPairs,
    source: Tensor,
    source_scales: Tensor | None,
    output: Tensor,
) -> None:
    gemm_kernel(tiling, activation).launch(
        _grid(tiling, order, projection),
        input=source,
        weights=projection.weights,
        global_scales=projection.global_scales,
        output=output,
        slabs=projection.slabs,
        chunks=projection.chunks,
        input_scales=source_scales,
        sorted_pairs=order.pairs,
        tiles=order.tiles,
        counts=order.counts,
        pairs_per_row=order.pairs.shape[0] // source.shape[0],
    )


def _fused_gemm(
    experts: ExpertWeights,
    tiling: Tiling,
    order: _SortedPairs,
    top_k: int,
    hidden: Tensor,
    activated: Tensor,
    output: Tensor,
) -> None:
    up, down = experts.up, experts.down
    (_, up_slabs, up_chunks, _), (_, down_slabs, down_chunks, _) = up.weights.shape, down.weights.shape
    gemm_kernel(tiling, experts.activation).launch(
        _grid(tiling, order, up, down),
        hidden=hidden,
        up_weights=up.weights,
        up_global_scales=up.global_scales,
        activated=activated,
        up_slabs=up_slabs,
        up_chunks=up_chunks,
        down_weights=down.weights,
        down_global_scales=down.global_scales,
        output=output,
        down_slabs=down_slabs,
        down_chunks=down_chunks,
        sorted_pairs=order.pairs,
        tiles=order.tiles,
        counts=order.counts,
        top_k=top_k,
    )
