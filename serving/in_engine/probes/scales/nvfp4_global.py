"""NVFP4 layers whose fused shards have different global scales."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import MergedColumnParallelLinear

from serving.in_engine.fake_gpu.cuda_platform import B200, RTX5090, Capability, set_capability
from serving.in_engine.fake_gpu.kernels import install_weight_kernels
from serving.in_engine.fake_gpu.layers import HIDDEN, expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_MODELOPT, _COMPRESSED = "ModelOpt NVFP4", "compressed-tensors NVFP4"
# Each format's names for the global scales of weights and of inputs.
_SCALE_NAMES = {
    _MODELOPT: ("weight_scale_2", "input_scale"),
    _COMPRESSED: ("weight_global_scale", "input_global_scale"),
    "Quark NVFP4": ("weight_scale_2", "input_scale_2"),
}
_BACKENDS = {"flashinfer_trtllm": B200, "flashinfer_cutedsl": B200, "cutlass": B200, "flashinfer_cutlass": RTX5090}
_WIDTH = 256
_GATE, _UP, _DOWN, _INPUT = (0.02, 0.03), (0.01, 0.057), (0.05, 0.07), (0.1, 0.1)


@probe("nvfp4-expert-scales", "An NVFP4 expert's up projection gets the gate's global scale")
def nvfp4_expert_scales() -> ProbeFinding:
    cases: dict[str, tuple[Any, ...]] = {
        f"{format} on {backend}": (_check_experts, gpu, format, backend)
        for format in _SCALE_NAMES
        for backend, gpu in _BACKENDS.items()
    }
    cases["one scale for both, as in Llama 4"] = (_check_experts, B200, _MODELOPT, "cutlass", False)
    cases |= {f"{format} with a clamp": (_check_clamped_experts, format) for format in (_MODELOPT, _COMPRESSED)}
    return check_cases(
        lambda check, *arguments: check(*arguments), cases, "the prepared scales give the checkpoint's values"
    )


@probe("nvfp4-dense-scales", "All shards of a fused NVFP4 layer, such as QKV, get one shard's global scale")
def nvfp4_dense_scales() -> ProbeFinding:
    return check_cases(
        _check_dense_output, {format: (format,) for format in _SCALE_NAMES}, "each shard keeps its scale"
    )


@probe("nvfp4-input-scales", "A fused NVFP4 layer picks an input scale that clips another shard's activations")
def nvfp4_input_scales() -> ProbeFinding:
    return check_cases(
        _check_input_scale, {format: (format,) for format in _SCALE_NAMES}, "the largest input scale is used"
    )


def _stored(format: str, scales: Any) -> Any:
    values = torch.as_tensor(scales, dtype=torch.float32)
    return 1 / values if format == _COMPRESSED else values


def _prepared_experts(format: str, up: tuple[float, ...] | None, **options: Any) -> Any:
    """Build, load and prepare experts inside `worker_context`. Without `up`, only the gate's scales are loaded."""
    layer = expert_layer(get_current_vllm_config().quant_config, _WIDTH, **options)
    weight, inputs = _SCALE_NAMES[format]
    torch.manual_seed(0)
    for parameter in layer.parameters():
        if parameter.ndim == 3:
            parameter.data.copy_(torch.randint(1, 100, parameter.shape))
    for column, scales in enumerate((_GATE, up) if up else (_GATE,)):
        getattr(layer, f"w13_{weight}").data[:, column] = _stored(format, scales)
        getattr(layer, f"w13_{inputs}").data[:, column] = _stored(format, _INPUT)
    getattr(layer, f"w2_{weight}").data[:] = _stored(format, _DOWN)
    getattr(layer, f"w2_{inputs}").data[:] = _stored(format, _INPUT)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _global_scales(layer: Any) -> tuple[Any, Any]:
    """Return the factors that the kernel applies to the w13 and w2 weights."""
    quant_config = layer.quant_method.moe_quant_config
    return quant_config.g1_alphas * quant_config.a1_gscale, quant_config.g2_alphas * quant_config.a2_gscale


def _check_experts(gpu: Capability, format: str, backend: str, loads_up: bool = True) -> str | None:
    set_capability(gpu)
    install_weight_kernels()
    with worker_context(config_for(format, moe_backend=backend)):
        layer, equal = _prepared_experts(format, _UP if loads_up else None), _prepared_experts(format, _GATE)
    for name in ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale"):
        if not torch.equal(getattr(layer, name).float(), getattr(equal, name).float()):
            return f"{name} is requantized"
    gate, up, down, inputs = map(torch.tensor, (_GATE, _UP if loads_up else _GATE, _DOWN, _INPUT))
    first, second = _global_scales(layer)
    # Up and down only ever appear as a product.
    if not (torch.allclose(first, gate) and torch.allclose(first * second, up * down)):
        return "the output is off by the ratio of up's scale to the gate's"
    if (1 / layer.quant_method.moe_quant_config.a2_gscale < 0.999 * inputs * first / up).any():
        return "the down projection's input is clipped"
    return None


def _check_clamped_experts(format: str) -> str | None:
    """Check a layer with a SwiGLU clamp, where up's scale cannot be folded into the down projection."""
    set_capability(RTX5090)
    install_weight_kernels()
    with worker_context(config_for(format, moe_backend="flashinfer_cutlass")):
        layers = [_prepared_experts(format, up, swiglu_limit=7.0) for up in (_UP, _GATE)]
    got, equal = (layer.w13_weight_scale.float().flatten(1) * _global_scales(layer)[0][:, None] for layer in layers)
    # This backend keeps up's rows before the gate's.
    expected = (
        equal.view(2, 2, -1) * torch.tensor([[up / gate, 1] for gate, up in zip(_GATE, _UP, strict=True)])[..., None]
    )
    # An E4M3 scale is within a sixteenth of any value.
    return None if torch.allclose(got, expected.flatten(1), rtol=1 / 16) else "up is off by the ratio of the two scales"


class _Float32Kernel:
    """A float32 fake of the linear kernel, for weights whose FP4 codes all mean 1."""

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply_weights(self, layer: Any, x: Any, bias: Any) -> Any:
        matrix = layer.weight_scale.float().repeat_interleave(16, 1) * layer.weight_global_scale
        return x @ matrix.T + bias


def _prepared_linear(format: str, weights: tuple[float, ...], inputs: tuple[float, ...]) -> Any:
    set_capability(B200)
    with worker_context(config_for(format)) as config:
        layer = MergedColumnParallelLinear(HIDDEN, [128, 64, 64], quant_config=config.quant_config, prefix="qkv")
        getattr(layer, "scheme", layer.quant_method).kernel = _Float32Kernel()
        layer.weight_scale.data.fill_(1)
        layer.bias.data.fill_(1)
        for name, scales in zip(_SCALE_NAMES[format], (weights, inputs), strict=True):
            parameter = getattr(layer, name)
            for shard, scale in enumerate(_stored(format, scales)):
                parameter.weight_loader(parameter, scale, shard)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _check_dense_output(format: str) -> str | None:
    scales = (0.02, 0.011, 0.037)
    layer = _prepared_linear(format, scales, (1, 1, 1))
    output, _ = layer(torch.ones(1, HIDDEN))
    expected = torch.tensor(scales).repeat_interleave(torch.tensor(layer.output_sizes)) * HIDDEN + 1
    error = float((output[0] / expected - 1).abs().max())
    return f"a shard's output is off by {error:.0%}" if error > 0.005 else None


def _check_input_scale(format: str) -> str | None:
    scale = float(_prepared_linear(format, (1, 1, 1), (0.5, 2, 1)).input_global_scale)
    return None if scale == 2 else f"of 0.5, 2 and 1 it picks {scale:g}"
