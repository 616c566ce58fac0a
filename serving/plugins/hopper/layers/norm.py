"""RMSNorm with an optional residual add."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.norm import MAX_HIDDEN, AddRmsNorm


class RmsNorm:
    """Wraps vLLM's RMSNorm, and is called like it."""

    def __init__(self, norm: Any) -> None:
        require_bf16(norm.weight)
        require(norm.hidden_size <= MAX_HIDDEN, f"a hidden size above {MAX_HIDDEN}")
        self._norm, shape = norm, (norm.hidden_size, norm.variance_epsilon)
        self._norm_only, self._add_and_norm = AddRmsNorm(*shape, branches=0), AddRmsNorm(*shape)
        self.kernels = [self._norm_only.kernel, self._add_and_norm.kernel]

    def __call__(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        result = self.add_and_norm(hidden, residual)
        return result[0] if residual is None else result

    def add_and_norm(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `hidden + residual`, and that sum."""
        hidden, weights = hidden.contiguous(), (self._norm.weight,)
        if residual is None:
            residual, normalized = self._norm_only.run(hidden, (), weights)
        else:
            residual, normalized = self._add_and_norm.run(residual.contiguous(), (hidden,), weights)
        return normalized, residual
