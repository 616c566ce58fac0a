"""The zero points of asymmetric GPTQ experts."""

import torch

from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, load_shard, quant_config, worker_context
from serving.in_engine.probes import ProbeFinding, combine_cases, probe, raised_in

WIDTH = 256
GROUP = 128


@probe("wna16-zero-points", "The WNA16 loader assumes 4 bits, so asymmetric INT8 experts fail to load")
def wna16_zero_points() -> ProbeFinding:
    with worker_context():
        problems = {f"INT{bits}": _check_zero_points(bits) for bits in (4, 8)}
    return combine_cases(problems, "the gate's and the up projection's zero points are in their own rows")


def _check_zero_points(bits: int) -> str | None:
    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": False, "desc_act": False}
    layer = expert_layer(quant_config("moe_wna16", settings), WIDTH)
    rows = WIDTH * bits // 8
    shards = {shard: torch.randint(0, 7, (HIDDEN // GROUP, rows), dtype=torch.uint8) for shard in ("w1", "w3")}
    try:
        for shard, stored in shards.items():
            load_shard(layer, "w13_qzeros", shard, stored.view(torch.int32))
    except RuntimeError as error:
        if raised_in(error, "moe_wna16_weight_loader") and "must match the existing size" in str(error):
            return f"{rows} rows of zero points do not fit the slice that the loader gives them"
        raise
    # GPTQ stores each zero point minus one.
    expected = torch.cat([stored.T for stored in shards.values()]) + (0x11 if bits == 4 else 1)
    return None if torch.equal(layer.w13_qzeros[0], expected) else "the zero points are in the wrong rows"
