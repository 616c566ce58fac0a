"""vLLM's own layers, holding the weights of a random one and ready to run. Use them inside `building`."""

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from serving.in_engine.fake_gpu.layers import expert_layer, modelopt, quant_config
from serving.in_engine.probes.formats import FORMATS

MODELOPT, COMPRESSED = "ModelOpt NVFP4", "compressed-tensors NVFP4"
WEIGHT_ONLY = "ModelOpt NVFP4, weights only"


def _quantization(format):
    if format == WEIGHT_ONLY:
        return quant_config("modelopt_fp4", modelopt("W4A16_NVFP4"))
    return quant_config("modelopt_fp4" if format == MODELOPT else "compressed-tensors", dict(FORMATS[format]))


def _fill(layer, prefix, projection, format):
    values, scales, global_scales = projection
    # compressed-tensors stores what ModelOpt multiplies by as a divisor.
    stored = (
        {"weight": values, "weight_scale_2": global_scales, "input_scale": global_scales}
        if format != COMPRESSED
        else {"weight_packed": values, "weight_global_scale": 1 / global_scales, "input_global_scale": global_scales}
    )
    for name, tensor in (stored | {"weight_scale": scales}).items():
        getattr(layer, prefix + name).data.copy_(tensor)


def vllm_experts(layer, backend="auto", format=MODELOPT, **options):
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
        **options,
    )
    values, scales, gate = layer.up
    both = torch.stack([gate, gate * layer.up_over_gate][: 1 + shape.activation.gated], 1)
    _fill(experts, "w13_", (values, scales, both), format)
    _fill(experts, "w2_", layer.down, format)
    experts.quant_method.process_weights_after_loading(experts)
    return experts


def vllm_routed_experts(layer, gate_weight, **options):
    """Returns vLLM's MoE runner, with a gate of these weights."""
    gate = GateLinear(*reversed(gate_weight.shape), params_dtype=torch.bfloat16)
    gate.weight.data.copy_(gate_weight)
    name = vllm_experts(layer, gate=gate, **options).layer_name
    return get_current_vllm_config().compilation_config.static_forward_context[name]


def vllm_linear(projection, backend="auto", format=MODELOPT):
    """The projection's experts become the shards of one fused layer."""
    values, scales, global_scales = projection
    shards, rows, half_columns = values.shape
    get_current_vllm_config().kernel_config.linear_backend = backend
    options = {"bias": False, "return_bias": False, "params_dtype": torch.bfloat16, "prefix": "layers.0.o_proj"}
    linear = MergedColumnParallelLinear(
        2 * half_columns, [rows] * shards, quant_config=_quantization(format), **options
    )
    _fill(linear, "", (values.flatten(0, 1), scales.flatten(0, 1), global_scales), format)
    linear.quant_method.process_weights_after_loading(linear)
    return linear


def vllm_head(projection):
    values, scales, global_scales = projection
    _, rows, half_columns = values.shape
    head = ParallelLMHead(rows, 2 * half_columns, quant_config=_quantization(MODELOPT), prefix="lm_head")
    _fill(head, "", (values[0], scales[0], global_scales), MODELOPT)
    head.quant_method.process_weights_after_loading(head)
    return head


def weight_bytes(layer):
    return sum(parameter.nbytes for parameter in layer.parameters())
