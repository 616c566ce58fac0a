"""An expert layer for a token or a few, in two launches: up with its activation, and down with the weighted sum."""

from functools import cache

from torch import Tensor

from serving.plugins.hopper.experts import Experts
from serving.plugins.hopper.layout import TILE, Projection
from serving.plugins.hopper.runtime import Variant
from serving.plugins.hopper.tiling import Activation, defines

MOST_TOKENS = 4
_STRIPS_PER_SLAB = 4
_MOST_WARPS, _MOST_SPLIT, _MOST_BATCH = 32, 8, 4
# About as many as the GPU holds at once.
_ENOUGH_WARPS = 3200


def suits(tokens: int, top_k: int, global_experts: int) -> bool:
    """Each pair reads its expert's weights for itself, which pays only while few share one."""
    return top_k <= _MOST_WARPS and (tokens <= 2 or (tokens <= MOST_TOKENS and 4 * tokens * top_k < global_experts))


@cache
def _variant(slabs: int, chunks: int, activation: Activation, outputs: int, choices: int) -> Variant:
    """`split` warps share out an expert's columns, and each asks for `batch` chunks at once."""
    filling = _ENOUGH_WARPS // (slabs * _STRIPS_PER_SLAB * outputs * choices)
    # A block of fewer than four warps hides too little latency.
    split = max(filling, -(-4 // choices))
    split = min(split, _MOST_SPLIT, _MOST_WARPS // choices, -(-chunks // _MOST_BATCH))
    rounds = -(-chunks // (split * _MOST_BATCH))
    batch = -(-chunks // (split * rounds))
    settings = defines(ACTIVATION=activation.name, CHOICES=choices, SPLIT=split, BATCH=batch)
    return Variant("few", 32 * choices * split, settings)


def variants(experts: Experts, tokens: int, top_k: int) -> tuple[Variant, Variant]:
    return (
        _variant(*experts.up.weights.shape[1:3], experts.activation, tokens * top_k, 1),
        _variant(*experts.down.weights.shape[1:3], Activation.NONE, tokens, top_k),
    )


def run(experts: Experts, hidden: Tensor, ids: Tensor, router_weights: Tensor | None, output: Tensor) -> None:
    """As `run_experts`, for a batch that `suits`."""
    tokens, top_k = ids.shape
    experts.check_batch(tokens, hidden, output)
    ids = ids.contiguous()
    factors = None if router_weights is None else router_weights.float().contiguous()
    activated = hidden.new_empty(ids.numel(), experts.down.weights.shape[2] * TILE)

    def project(variant: Variant, projection: Projection, source: Tensor, target: Tensor, by: Tensor | None) -> None:
        variant.launch(
            (projection.weights.shape[1] * _STRIPS_PER_SLAB, len(target)),
            *experts.choices(ids),
            *(source, *projection.operands(target), ids.numel() // len(source), by),
        )

    up, down = variants(experts, tokens, top_k)
    project(up, experts.up, hidden, activated, None)
    project(down, experts.down, activated, output, factors)
