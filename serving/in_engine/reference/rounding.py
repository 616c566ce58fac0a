"""Simulates what a right server loses to rounding: in BF16, its quantized activations and its cache."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn import functional

from serving.in_engine.reference.formats import FP4_MAGNITUDES, Matrix

_FP8_MAX = 448.0
_FIRST_WITH_FP8, _HOPPER, _FIRST_WITH_FP4 = 89, 90, 100
# An FP4 value times its block scale, over this, fits FP8.
_FOLD = 8
_FP4_BLOCK, _FP8_BLOCK = 16, 128


@dataclass(frozen=True)
class Rounding:
    """The default rounds nothing."""

    dtype: torch.dtype = torch.float32
    capability: int = 0
    fp8_cache: bool = False
    fp8_prefill: bool = False

    @property
    def folds(self) -> bool:
        """Whether a large batch of an NVFP4 layer runs in FP8. A small one has less noise, so the floor covers it."""
        return self.capability == _HOPPER and self.fp8_prefill

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype).float() if tensor.dtype == torch.float32 else tensor

    def cached(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.fp8_cache:
            # The scale is 1, unless that would clip: an exporter then calibrates one.
            return _fp8(tensor, (tensor.abs().max() / _FP8_MAX).clamp(min=1))
        return self.value(tensor)

    def indexed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A query or key of sparse attention's indexer, which vLLM keeps in FP8 whatever the KV cache's type."""
        return _fp8_inputs(tensor, Matrix(tensor, "fp8-blocks")) if self.capability >= _FIRST_WITH_FP8 else tensor

    def linear(self, inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None = None) -> torch.Tensor:
        inputs, weight = self.value(inputs), matrix.values
        if matrix.inputs == "fp4" and self.capability >= _FIRST_WITH_FP4:
            inputs = _fp4(inputs, matrix.input_scale or 1)
        elif matrix.inputs in ("fp8", "fp8-blocks") and self.capability >= _FIRST_WITH_FP8:
            inputs = _fp8_inputs(inputs, matrix)
        elif matrix.global_scale and self.folds:
            inputs, weight = _fp8_inputs(inputs, Matrix(weight)), _folded(weight, matrix.global_scale)
        else:
            weight = self.value(weight)
        return self.value(functional.linear(inputs, weight, bias))


def _fp8(tensor: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    return (tensor / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float() * scale


def _folded(weight: torch.Tensor, global_scale: float) -> torch.Tensor:
    """The kernels raise the block scales by a power of two, until the largest is near FP8's largest."""
    headroom = FP4_MAGNITUDES[-1] * _FP8_MAX * global_scale / max(float(weight.abs().max()), 1e-30)
    return _fp8(weight, _FOLD * global_scale / 2 ** max(0, math.floor(math.log2(headroom))))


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
