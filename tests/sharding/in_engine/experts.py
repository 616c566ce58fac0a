"""Recovers the effective weight matrices of an MoE layer from its kernels' layouts, padding included."""

from dataclasses import dataclass

import torch

from serving.in_engine.dry_load.layers import experts_backend
from serving.plugins.hopper.ops.moe.weights import Projection
from tests.plugins.kernel_emulation import dequantize_packed
from tests.sharding.in_engine import layouts


@dataclass
class Expert:
    """`gate` is None where the activation is not gated. The input scales are None unless the kernel has static ones."""

    gate: torch.Tensor | None
    up: torch.Tensor
    down: torch.Tensor
    input_scale: float | None = None
    down_input_scale: float | None = None


class _Gemm:
    """The kernel's inputs for one expert's first or second GEMM."""

    def __init__(self, layer, number, expert):
        def own(name):
            value = getattr(config, name.format(number))
            return value if value is None else value.detach().flatten()[0] if value.numel() == 1 else value[expert]

        config, name = layer.quant_method.moe_quant_config, "w13_weight" if number == 1 else "w2_weight"
        self.weight = getattr(layer, name if hasattr(layer, name) else f"{name}_packed").data[expert]
        self.scales, self.alpha, self.block = own("w{}_scale"), own("g{}_alphas"), config.block_shape
        inverse = own("a{}_gscale")
        self.input_scale = own("a{}_scale") if inverse is None else 1 / inverse
        self.rows = layer.moe_config.hidden_dim if number == 2 else self.weight.shape[self.weight.ndim - 2]

    def plain(self):
        if self.scales is None:
            return self.weight
        if self.weight.dtype == torch.uint8:
            return self.nvfp4(layouts.unswizzled(self.scales))
        return layouts.scaled(
            self.weight, self.scales if self.alpha is None else self.alpha / self.input_scale, self.block
        )

    def nvfp4(self, scales):
        return layouts.scaled(self.weight, scales, (1, 16)) * (self.alpha / self.input_scale)

    def trtllm(self):
        if self.scales is None:
            return layouts.unshuffled(layouts.from_block_major(self.weight, self.rows))
        if self.weight.dtype == torch.uint8:
            return layouts.unshuffled(self.nvfp4(self.scales))
        if self.block:
            return layouts.scaled(
                layouts.unshuffled(layouts.from_block_major(self.weight, self.rows), 64), self.scales, self.block
            )
        return layouts.unshuffled(layouts.scaled(self.weight, self.scales))

    def marlin(self):
        if self.alpha is not None:
            return layouts.marlin_nvfp4(self.weight, self.scales, self.alpha)
        scales = layouts.marlin_scales(self.scales)
        return layouts.scaled(layouts.marlin_words(self.weight, len(scales)), scales)

    def hopper(self):
        return dequantize_packed(Projection(self.weight[None], self.alpha[None]), 0).float()


def _gate_first(rows, _):
    return rows.chunk(2)


def _up_first(rows, _):
    return rows.chunk(2)[::-1]


def _trtllm_order(rows, gemm):
    return _up_first(rows, gemm) if gemm.block else (rows[1::2], rows[::2])


def _gate_first_by_8(rows, _):
    return rows.unflatten(0, (-1, 2, 8)).transpose(0, 1).flatten(1, 2)


def _up_first_by_32(rows, _):
    return rows.unflatten(0, (-1, 2, 32)).transpose(0, 1).flatten(1, 2).flip(0)


# How each backend reads a matrix, and where it looks for the gate and the up projection in the first one.
_READERS = {
    "TRITON": (_Gemm.plain, _gate_first),
    "DEEPGEMM": (_Gemm.plain, _gate_first),
    "VLLM_CUTLASS": (_Gemm.plain, _gate_first),
    "FLASHINFER_CUTLASS": (_Gemm.plain, _up_first),
    "FLASHINFER_CUTEDSL": (_Gemm.plain, _up_first_by_32),
    "FLASHINFER_TRTLLM": (_Gemm.trtllm, _trtllm_order),
    "MARLIN": (_Gemm.marlin, _gate_first),
    "PLUGIN": (_Gemm.hopper, _gate_first_by_8),
}


def backend(layer):
    return experts_backend(layer.quant_method)


def has_reader(layer):
    """Some backends have another layout for each format."""
    method = type(layer.quant_method).__name__
    unread = {"MARLIN": "Fp8" in method, "FLASHINFER_CUTEDSL": "Unquantized" not in method}
    return backend(layer) in _READERS and not unread.get(backend(layer))


def receives_quantized_inputs(layer):
    """Whether tokens are quantized before they are sent to their experts' ranks, which must then agree on the scale."""
    kernel = layer.quant_method.moe_kernel
    return (
        "NoDPEP" not in type(kernel.prepare_finalize).__name__ and not kernel.fused_experts.expects_unquantized_inputs
    )


def read(layer):
    matrix_of, split = _READERS[backend(layer)]
    experts = []
    for number in range(layer.local_num_experts):
        first, second = _Gemm(layer, 1, number), _Gemm(layer, 2, number)
        gate, up = split(matrix_of(first), first) if layer.moe_config.is_act_and_mul else (None, matrix_of(first))
        scales = (gemm.input_scale and float(gemm.input_scale) for gemm in (first, second))
        experts.append(Expert(gate, up, matrix_of(second), *scales))
    return experts


def read_as_loaded(layer):
    """Read the layer before `process_weights_after_loading`, while its parameters are in the checkpoint's format."""
    count = 2 if layer.moe_config.is_act_and_mul else 1
    return [
        Expert(*(None, *_as_loaded(layer, "w13_", number, count))[-2:], *_as_loaded(layer, "w2_", number, 1))
        for number in range(layer.local_num_experts)
    ]


def _as_loaded(layer, prefix, expert, count):
    parts = {
        name.removeprefix(prefix).removesuffix("_packed").removesuffix("_inv"): part[expert].T
        if getattr(part, "is_transposed", False) and part.ndim == 3
        else part[expert]
        for name, part in layer.named_parameters(recurse=False)
        if name.startswith(f"{prefix}weight")
    }
    scales = parts.get("weight_scale", torch.ones(()))
    block = getattr(layer.quant_method, "moe_block_shape", None) or getattr(layer, "weight_block_size", None)
    global_scale = (
        parts["weight_scale_2"] if "weight_scale_2" in parts else 1 / parts.get("weight_global_scale", torch.ones(()))
    )
    return (
        layouts.scaled(parts["weight"], scales, block).unflatten(0, (count, -1)) * global_scale.reshape(-1, 1, 1)
    ).unbind()
