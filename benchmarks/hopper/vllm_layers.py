"""vLLM's own layers, holding the weights of a random one and ready to run. Use them inside `building`."""

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear

from serving.in_engine.probes.formats import FORMATS
from serving.in_engine.stand_ins.layers import expert_layer, quant_config

MODELOPT, COMPRESSED = "ModelOpt NVFP4", "compressed-tensors NVFP4"


def _quantization(format):
    return quant_config("modelopt_fp4" if format == MODELOPT else "compressed-tensors", dict(FORMATS[format]))


def _fill(layer, prefix, projection, format):
    values, scales, global_scales = projection
    # compressed-tensors stores what ModelOpt multiplies by as a divisor.
    stored = (
        {"weight": values, "weight_scale_2": global_scales, "input_scale": global_scales}
        if format == MODELOPT
        else {"weight_packed": values, "weight_global_scale": 1 / global_scales, "input_global_scale": global_scales}
    )
    for name, tensor in (stored | {"weight_scale": scales}).items():
        parameter = getattr(layer, prefix + name).data
        # Gate and up have a global scale each.
        parameter.copy_(tensor[:, None] if parameter.dim() > tensor.dim() == 1 else tensor)


def vllm_experts(layer, backend="auto", format=MODELOPT):
    shape = layer.shape
    get_current_vllm_config().kernel_config.moe_backend = backend
    experts = expert_layer(
        _quantization(format),
        shape.width,
        hidden=shape.hidden,
        gated=shape.activation.gated,
        num_experts=shape.experts,
        top_k=shape.top_k,
        activation=shape.activation.value,
        apply_router_weight_on_input=shape.weight_on_input,
    )
    _fill(experts, "w13_", layer.up, format)
    _fill(experts, "w2_", layer.down, format)
    experts.quant_method.process_weights_after_loading(experts)
    return experts


def vllm_linear(projection, backend="auto", format=MODELOPT):
    _, rows, half_columns = projection[0].shape
    get_current_vllm_config().kernel_config.linear_backend = backend
    options = {"bias": False, "return_bias": False, "params_dtype": torch.bfloat16, "prefix": "layers.0.o_proj"}
    linear = ReplicatedLinear(2 * half_columns, rows, quant_config=_quantization(format), **options)
    _fill(linear, "", [tensor[0] for tensor in projection], format)
    linear.quant_method.process_weights_after_loading(linear)
    return linear


def weight_bytes(layer):
    return sum(parameter.nbytes for parameter in layer.parameters())
