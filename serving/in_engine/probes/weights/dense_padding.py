"""A dense layer whose output shard has a width that its kernel does not support."""

import torch

from serving.in_engine.fake_gpu.layers import HIDDEN, worker_context
from serving.in_engine.probes import ProbeFinding, absent, present, probe, raised_in
from serving.in_engine.probes.formats import config_for

# The output width of Nemotron-3 Nano's in_proj at TP8.
_ROWS = 1288


@probe("fp8-channel-padding", "A dense FP8 layer with per-channel scales fails to load if it needs padding")
def fp8_channel_padding() -> ProbeFinding:
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    scales = torch.arange(1.0, _ROWS + 1)
    with worker_context(config_for("compressed-tensors FP8", linear_backend="cutlass")) as config:
        layer = ColumnParallelLinear(HIDDEN, _ROWS, bias=False, quant_config=config.quant_config, prefix="in_proj")
        layer.weight_scale.weight_loader(layer.weight_scale, scales[:, None])
        try:
            layer.quant_method.process_weights_after_loading(layer)
        except AssertionError as error:
            if raised_in(error, "set_weight_attrs"):
                return present("padding the scales fails an assertion")
            raise
    actual = layer.weight_scale.flatten()
    if len(actual) == layer.weight.shape[1] and torch.equal(actual[:_ROWS], scales):
        return absent(f"the weight and its scales have {len(actual)} channels")
    return present("the scales do not match the padded weight")
