"""Block-quantized FP8 experts whose width ends in a partial block."""

import torch

from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, load_shard, quant_config, worker_context
from serving.in_engine.probes import ProbeFinding, combine_cases, not_applicable, probe, raised_in
from serving.in_engine.sweep.checkpoints import BLOCK, FP8_BLOCK

WIDTH = 704  # Gemma-4's: five blocks and a half


@probe("fp8-partial-block", "Block FP8 experts fail to load if their width is not a multiple of the block")
def fp8_partial_block() -> ProbeFinding:
    with worker_context():
        try:
            problems = {f"TP{ranks}": _check_scales(ranks) for ranks in (1, 2)}
        except ValueError as error:
            if "is not divisible by weight quantization block" in str(error):
                return not_applicable("This release rejects such a width before loading.")
            raise
    return combine_cases(problems, "each channel has the scale of its block")


def _check_scales(ranks: int) -> str | None:
    """Check the scales that the last of `ranks` ranks loads."""
    layer = expert_layer(quant_config("fp8", FP8_BLOCK), WIDTH, tp_size=ranks)
    layer.moe_config.moe_parallel_config.tp_rank = ranks - 1
    gate, up, down = torch.rand(3, WIDTH // BLOCK + 1, HIDDEN // BLOCK, dtype=torch.float32)
    try:
        load_shard(layer, "w13_weight_scale_inv", "w1", gate)
        load_shard(layer, "w13_weight_scale_inv", "w3", up)
        load_shard(layer, "w2_weight_scale_inv", "w2", down.T)
    except RuntimeError as error:
        if raised_in(error, "_load_w13") and "must match the size" in str(error):
            return "the scales do not fit their parameter"
        raise
    rows, columns = layer.quant_method.moe_block_shape
    channels = torch.arange(WIDTH // ranks)
    blocks = (channels + WIDTH - len(channels)) // BLOCK
    loaded = (*layer.w13_weight_scale_inv[0].chunk(2), layer.w2_weight_scale_inv[0].T)
    placed = all(
        torch.equal(scales[channels // rows, :: BLOCK // columns], stored[blocks])
        for scales, stored in zip(loaded, (gate, up, down), strict=True)
    )
    return None if placed else "channels have the scale of another block"
