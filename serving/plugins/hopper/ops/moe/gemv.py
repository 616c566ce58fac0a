"""An MoE layer for a few tokens, as two GEMVs: up with the activation, and down with the weighted sum."""

from functools import cache

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.weights import ExpertWeights, Projection
from serving.plugins.hopper.ops.sizes import cdiv

MAX_TOKENS = 6
# Beyond this, only for experts that are all on this rank. Otherwise a token's few local experts leave most warps idle.
_MAX_MAPPED_TOKENS = 4
_BLOCKS_PER_SLAB = 4
_MAX_WARPS, _MAX_SPLIT, _MAX_BATCH = 32, 8, 4
# About as many as the GPU runs at once.
_TARGET_WARPS = 3200


def is_preferred(experts: ExpertWeights, tokens: int, top_k: int) -> bool:
    """Each pair reads its expert's weights separately, which pays only while few pairs share an expert."""
    limit = MAX_TOKENS if experts.expert_map is None else _MAX_MAPPED_TOKENS
    few_share = tokens <= 2 or 4 * tokens * top_k < experts.global_count
    return top_k <= _MAX_WARPS and 0 < tokens <= limit and few_share


@cache
def _kernel(slabs: int, chunks: int, activation: Activation, outputs: int, choices: int) -> Kernel:
    """`split` warps split an expert's columns, and each loads `batch` chunks at once."""
    fills_gpu = _TARGET_WARPS // (slabs * _BLOCKS_PER_SLAB * outputs * choices)
    # A block of fewer than four warps hides too little latency.
    split = max(fills_gpu, cdiv(4, choices))
    split = min(split, _MAX_SPLIT, _MAX_WARPS // choices, cdiv(chunks, _MAX_BATCH))
    # One more chunk in a batch is worth its registers where it saves one of many rounds.
    rounds = cdiv(chunks, split * (_MAX_BATCH + (chunks > 4 * split * _MAX_BATCH)))
    batch = cdiv(chunks, split * rounds)
    settings = defines(ACTIVATION=activation.name, CHOICES=choices, SPLIT=split, BATCH=batch)
    return Kernel("moe_gemv", 32 * choices * split, settings)


def kernels(experts: ExpertWeights, tokens: int, top_k: int) -> tuple[Kernel, Kernel]:
    """The kernels of the up and the down projection."""
    return (
        _kernel(experts.up.slabs, experts.up.chunks, experts.activation, tokens * top_k, 1),
        _kernel(experts.down.slabs, experts.down.chunks, Activation.NONE, tokens, top_k),
    )


class MoeGemv:
    """The two launches for one batch, where `is_preferred` holds. The tensors are those of `gemm.run`.

    A weight on the input scales the up projection's sums instead, which is the same. With `overlaps`, each launch
    runs beside the kernel before it, under the conditions that cuda/moe/moe_gemv.cu gives.
    """

    def __init__(
        self,
        experts: ExpertWeights,
        ids: Tensor,
        router_weights: Tensor | None,
        *,
        weight_on_input: bool = False,
        overlaps: bool = False,
    ) -> None:
        self._experts, self._ids, self._overlaps = experts, ids.contiguous(), overlaps
        factors = None if router_weights is None else router_weights.float().contiguous()
        self._up_factors = factors if weight_on_input else None
        self._down_factors = None if weight_on_input else factors
        self._up, self._down = kernels(experts, ids.shape[0], ids.shape[1])

    def up(self, hidden: Tensor) -> Tensor:
        self._experts.check_batch(len(self._ids), hidden)
        activated = hidden.new_empty(self._ids.numel(), self._experts.down.columns)
        self._launch(self._up, self._experts.up, hidden, activated, self._up_factors)
        return activated

    def down(self, activated: Tensor, output: Tensor) -> None:
        self._experts.check_batch(len(self._ids), output)
        self._launch(self._down, self._experts.down, activated, output, self._down_factors)

    def _launch(
        self, kernel: Kernel, projection: Projection, source: Tensor, target: Tensor, factors: Tensor | None
    ) -> None:
        kernel.launch(
            (projection.slabs * _BLOCKS_PER_SLAB, target.shape[0]),
            input=source,
            weights=projection.weights,
            global_scales=projection.global_scales,
            output=target,
            slabs=projection.slabs,
            chunks=projection.chunks,
            pairs_per_row=self._ids.numel() // source.shape[0],
            router_weights=factors,
            overlaps=int(self._overlaps),
            **self._experts.id_arguments(self._ids),
        )
