"""MXFP4 experts on Marlin, at a width that is not a multiple of its tile."""

import torch

from serving.in_engine.fake_gpu.layers import load_shard, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.router_weight.fake_kernels import replace_function
from serving.in_engine.sweep.layer import SweepLayer
from serving.messages.sweep import UNALIGNED_WIDTH, Case

MARLIN_TILE = 64


@probe("mxfp4-marlin-width", "MXFP4 experts reach Marlin at a width that its kernels reject")
def mxfp4_marlin_width() -> ProbeFinding:
    with worker_context():
        return check_cases(
            _check_padding, {"gated": (True,), "non-gated": (False,)}, "each shard is padded with zeros to the tile"
        )


def _check_padding(gated: bool) -> str | None:
    case = Case("mxfp4", "marlin", gated, width=UNALIGNED_WIDTH, hidden=256, experts=2)
    layer = SweepLayer(case)
    shards = ("w1", "w3") if gated else ("w1",)
    for shard in shards:
        load_shard(
            layer.experts, "w13_weight_packed", shard, torch.ones(case.width, case.hidden // 2, dtype=torch.uint8)
        )
    load_shard(layer.experts, "w2_weight_packed", "w2", torch.ones(case.hidden, case.width // 2, dtype=torch.uint8))
    repacked = []

    def repack(b_q_weight: torch.Tensor, size_k: int, size_n: int) -> torch.Tensor:
        repacked.append(b_q_weight.T.contiguous().view(torch.uint8))
        return torch.zeros(size_k // 16, size_n * 2, dtype=torch.int32)

    replace_function("gptq_marlin_repack", repack)
    layer.prepare_kernel()
    gate_and_up, down = repacked[0], repacked[case.experts]
    width = down.shape[1] * 2
    if width % MARLIN_TILE:
        return f"Marlin gets {width} channels, which is not a multiple of {MARLIN_TILE}"
    real = torch.arange(width) < case.width
    placed = gate_and_up.eq(real.repeat(len(shards))[:, None]).all() and down.eq(real[::2]).all()
    return None if placed else "the padding is misplaced, or not zero"
