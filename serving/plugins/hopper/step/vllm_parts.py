"""vLLM's norms and linear layers as parts of a fused layer, and how a part says that it is not covered."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from serving.plugins.hopper.step.norms import MOST_HIDDEN, Norms
from serving.plugins.hopper.step.unquantized import Unquantized
from serving.plugins.hopper.tiling import Activation


class NotCoveredError(Exception):
    """Names what the fused layers lack."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotCoveredError(otherwise)


def require_bf16(*tensors: Tensor) -> None:
    require(all(each.dtype == torch.bfloat16 and each.is_contiguous() for each in tensors), "weights of this type")


class FusedNorm:
    """In place of vLLM's RMSNorm."""

    def __init__(self, norm: Any) -> None:
        require_bf16(norm.weight)
        require(norm.hidden_size <= MOST_HIDDEN, "a hidden size this large")
        self._norm, shape = norm, (norm.hidden_size, norm.variance_epsilon)
        self._alone, self._adding = Norms(*shape, branches=0), Norms(*shape)
        self.variants = [self._alone.variant, self._adding.variant]

    def __call__(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        result = self.add(hidden, residual)
        return result[0] if residual is None else result

    def add(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The normalized sum, and the sum."""
        hidden, weights = hidden.contiguous(), (self._norm.weight,)
        if residual is None:
            residual, normalized = self._alone.apply(hidden, (), weights)
        else:
            residual, normalized = self._adding.apply(residual.contiguous(), (hidden,), weights)
        return normalized, residual


class Linear:
    """Other formats need torch.compile to quantize their input at speed, so a model with one is left to it."""

    def __init__(self, layer: Any, activation: Activation = Activation.NONE) -> None:
        self._layer, self._kernel = layer, None
        require(layer.bias is None, "a bias")
        self.is_unquantized = type(layer.quant_method) is UnquantizedLinearMethod
        if self.is_unquantized:
            require_bf16(layer.weight)
            self._kernel = Unquantized(layer.weight.shape[0], layer.weight.shape[1], activation)
            require(self._kernel.is_covered, "dense layers of this shape")
        else:
            require(hasattr(layer, "on_hopper_kernels") and not activation.gated, "dense layers in this format")
        self.variants = self._kernel.variants if self._kernel else []

    def __call__(self, x: Tensor) -> Tensor:
        if self._kernel:
            return self._kernel.multiply(x, self._layer.weight)
        product: Tensor = self._layer.quant_method.apply(self._layer, x, None)
        return product
