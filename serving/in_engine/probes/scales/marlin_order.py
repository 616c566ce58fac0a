"""The order in which Marlin stores the group scales of integer experts."""

import torch

from serving.in_engine.fake_gpu.kernels import install_weight_kernels
from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, load_shard, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_GROUP = 32


@probe("marlin-scale-order", "Marlin reads wrong scales if a rank's shard of integer experts is one group wide")
def marlin_scale_order() -> ProbeFinding:
    install_weight_kernels()
    formats = {"GPTQ": "scales", "AWQ": "scales", "compressed-tensors INT4": "weight_scale"}
    cases = {
        f"{format} at a width of {width}": (format, name, width)
        for format, name in formats.items()
        for width in (_GROUP, 4 * _GROUP)
    }
    return check_cases(_check_order, cases, "the scales are in the order for an input of several groups")


def _check_order(format: str, name: str, width: int) -> str | None:
    torch.manual_seed(0)
    shapes = {"w1": (HIDDEN, width), "w3": (HIDDEN, width), "w2": (width, HIDDEN)}
    scales = {shard: torch.rand(inputs // _GROUP, outputs).bfloat16() for shard, (inputs, outputs) in shapes.items()}
    with worker_context(config_for(format, moe_backend="marlin")) as config:
        layer = expert_layer(config.quant_config, width)
        for shard, stored in scales.items():
            fused = "w2" if shard == "w2" else "w13"
            load_shard(layer, f"{fused}_{name}", shard, stored if name == "scales" else stored.T)
        layer.quant_method.process_weights_after_loading(layer)
    # After padding, both inputs have several groups. Marlin then stores every 64 scales as a transposed 8 x 8.
    w13, w2 = (getattr(layer, f"{fused}_{name}")[0] for fused in ("w13", "w2"))
    w13, w2 = (actual.reshape(-1, 8, 8).mT.reshape(actual.shape) for actual in (w13, w2))
    gate, up = w13.chunk(2, dim=1)
    actual = {"w1": gate[:, :width], "w3": up[:, :width], "w2": w2[: width // _GROUP]}
    wrong = [shard for shard in scales if not torch.equal(actual[shard], scales[shard])]
    return f"the scales of {', '.join(wrong)} are out of order" if wrong else None
