"""An MoE layer for a few tokens, as two GEMVs: up with the activation, and down with the weighted sum."""

from functools import cache

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.weights import ExpertWeights, Projection
from serving.plugins.hopper.ops.sizes import cdiv

MAX_TOKENS = 4
_BLOCKS_PER_SLAB = 4
_MAX_WARPS, _MAX_SPLIT, _MAX_BATCH = 32, 8, 4
# About as many as the GPU runs at once.
_TARGET_WARPS = 3200


def is_preferred(tokens: int, top_k: int, global_experts: int) -> bool:
    """Each pair reads its expert's weights separately, which pays only while few pairs share an expert."""
    return top_k <= _MAX_WARPS and (tokens <= 2 or (tokens <= MAX_TOKENS and 4 * tokens * top_k < global_experts))


@cache
def _kernel(slabs: int, chunks: int, activation: Activation, outputs: int, choices: int) -> Kernel:
    """`split` warps split an expert's columns, and each loads `batch` chunks at once."""
    fills_gpu = _TARGET_WARPS // (slabs * _BLOCKS_PER_SLAB * outputs * choices)
    # A block of fewer than four warps hides too little latency.
    split = max(fills_gpu, cdiv(4, choices))
    split = min(split, _MAX_SPLIT, _MAX_WARPS // choices, cdiv(chunks, _MAX_BATCH))
    rounds = cdiv(chunks, split * _MAX_BATCH)
    batch = cdiv(chunks, split * rounds)
    settings = defines(ACTIVATION=activation.name, CHOICES=choices, SPLIT=split, BATCH=batch)
    return Kernel("moe_gemv", 32 * choices * split, settings)


def kernels(experts: ExpertWeights, tokens: int, top_k: int) -> tuple[Kernel, Kernel]:
    """The kernels of the up and the down projection."""
    return (
        _kernel(experts.up.slabs, experts.up.chunks, experts.activation, tokens * top_k, 1),
        _kernel(experts.down.slabs, experts.down.chunks, Activation.NONE, tokens, top_k),
    )


def run(experts: ExpertWeights, hidden: Tensor, ids: Tensor, router_weights: Tensor | None, output: Tensor) -> None:
    """Takes the same tensors as `gemm.run`, for a batch where `is_preferred` holds."""
    tokens, top_k = ids.shape
    experts.check_batch(tokens, hidden, output)
    ids = ids.contiguous()
    factors = None if router_weights is None else router_weights.float().contiguous()
    activated = hidden.new_empty(ids.numel(), experts.down.columns)

    def project(kernel: Kernel, projection: Projection, source: Tensor, target: Tensor, by: Tensor | None) -> None:
        kernel.launch(
            (projection.slabs * _BLOCKS_PER_SLAB, target.shape[0]),
            input=source,
            weights=projection.weights,
            global_scales=projection.global_scales,
            output=target,
            slabs=projection.slabs,
            chunks=projection.chunks,
            pairs_per_row=ids.numel() // source.shape[0],
            router_weights=by,
            **experts.id_arguments(ids),
        )

    up, down = kernels(experts, tokens, top_k)
    project(up, experts.up, hidden, activated, None)
    project(down, experts.down, activated, output, factors)
