"""Simulates the rounding error of a correct server: BF16, quantized activations and the KV cache."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn import functional

from serving.in_engine.reference.formats import FP4_MAGNITUDES, Matrix

_FP8_MAX = 448.0
_MIN_FP8_CAPABILITY, _HOPPER, _MIN_FP4_CAPABILITY = 89, 90, 100
# An FP4 value times its block scale fits in FP8 once it is divided by this.
_FP8_SCALE = 8
_FP4_BLOCK, _FP8_BLOCK = 16, 128


@dataclass(frozen=True)
class Rounding:
    """The roundings to simulate. The defaults round nothing."""

    dtype: torch.dtype = torch.float32
    capability: int = 0
    fp8_cache: bool = False
    fp8_prefill: bool = False

    @property
    def runs_nvfp4_in_fp8(self) -> bool:
        """Whether NVFP4 layers run large batches in FP8. Small batches have less error, so the floor covers them."""
        return self.capability == _HOPPER and self.fp8_prefill

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype).float() if tensor.dtype == torch.float32 else tensor

    def cached(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.fp8_cache:
            # The scale is 1, unless that would clip, in which case an exporter would have calibrated one.
            return _fp8(tensor, (tensor.abs().max() / _FP8_MAX).clamp(min=1))
        return self.value(tensor)

    def indexed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Round a query or key of sparse attention's indexer, which vLLM keeps in FP8 for any KV cache dtype."""
        return _fp8_inputs(tensor, Matrix(tensor, "fp8-blocks")) if self.capability >= _MIN_FP8_CAPABILITY else tensor

    def linear(self, inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None = None) -> torch.Tensor:
        inputs, weight = self.value(inputs), matrix.values
        if matrix.inputs == "fp4" and self.capability >= _MIN_FP4_CAPABILITY:
            inputs = _fp4(inputs, matrix.input_scale or 1)
        elif matrix.inputs in ("fp8", "fp8-blocks") and self.capability >= _MIN_FP8_CAPABILITY:
            inputs = _fp8_inputs(inputs, matrix)
        elif matrix.global_scale and self.runs_nvfp4_in_fp8:
            inputs, weight = _fp8_inputs(inputs, Matrix(weight)), _dequant_to_fp8(weight, matrix.global_scale)
        else:
            weight = self.value(weight)
        return self.value(functional.linear(inputs, weight, bias))


def _fp8(tensor: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    return (tensor / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float() * scale


def _dequant_to_fp8(weight: torch.Tensor, global_scale: float) -> torch.Tensor:
    """Round a weight as the Hopper kernels do: scaled by a power of two until the largest nears FP8's maximum."""
    headroom = FP4_MAGNITUDES[-1] * _FP8_MAX * global_scale / max(float(weight.abs().max()), 1e-30)
    return _fp8(weight, _FP8_SCALE * global_scale / 2 ** max(0, math.floor(math.log2(headroom))))


def _fp8_inputs(inputs: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    if matrix.input_scale:
        return _fp8(inputs, matrix.input_scale)
    blocks = inputs.split(_FP8_BLOCK, -1) if matrix.inputs == "fp8-blocks" else [inputs]
    return torch.cat([_fp8(each, each.abs().amax(-1, True).clamp(min=1e-20) / _FP8_MAX) for each in blocks], -1)


def _fp4(inputs: torch.Tensor, global_scale: float) -> torch.Tensor:
    blocks = inputs.unflatten(-1, (-1, _FP4_BLOCK))
    scales = _fp8(blocks.abs().amax(-1, True) / FP4_MAGNITUDES[-1], global_scale)
    edges = inputs.new_tensor([(low + high) / 2 for low, high in pairwise(FP4_MAGNITUDES)])
    levels = torch.bucketize((blocks.abs() / scales.clamp(min=1e-30)).contiguous(), edges)
    return (inputs.new_tensor(FP4_MAGNITUDES)[levels] * blocks.sign() * scales).flatten(-2)
