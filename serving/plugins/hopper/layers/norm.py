"""RMSNorm with an optional residual add, and the all-reduce before it."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.norm import MAX_HIDDEN, AddRmsNorm


class RmsNorm:
    """Wraps vLLM's RMSNorm, and is called like it."""

    def __init__(self, norm: Any) -> None:
        require_bf16(norm.weight)
        require(norm.hidden_size <= MAX_HIDDEN, f"a hidden size above {MAX_HIDDEN}")
        self.module, shape = norm, (norm.hidden_size, norm.variance_epsilon)
        self._norm_only, self._add_and_norm = AddRmsNorm(*shape, branches=0), AddRmsNorm(*shape)
        self.kernels = [self._norm_only.kernel, self._add_and_norm.kernel]

    def __call__(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        result = self.add_and_norm(hidden, residual)
        return result[0] if residual is None else result

    def add_and_norm(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `hidden + residual`, and that sum."""
        hidden, weights = hidden.contiguous(), (self.module.weight,)
        if residual is None:
            residual, normalized = self._norm_only.run(hidden, (), weights)
        else:
            residual, normalized = self._add_and_norm.run(residual.contiguous(), (hidden,), weights)
        return normalized, residual


class AllReduceNorm(RmsNorm):
    """Uses vLLM's fused all-reduce and norm wherever its compiled layers would."""

    def __init__(self, norm: Any, config: Any) -> None:
        super().__init__(norm)
        self._fused = None
        if config.parallel_config.tensor_parallel_size > 1 and config.compilation_config.pass_config.fuse_allreduce_rms:
            # It imports FlashInfer's collectives, which takes seconds.
            from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

            # It reads these two of a norm, and calls the norm for a batch that is too large to fuse.
            self._fused, self.weight, self.variance_epsilon = (
                fused_allreduce_rms_norm,
                norm.weight,
                norm.variance_epsilon,
            )

    def reduce_add_and_norm(self, partial_sum: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """As `add_and_norm`, of the sum over all ranks. It may overwrite `partial_sum`."""
        if self._fused is None:
            return self.add_and_norm(tensor_model_parallel_all_reduce(partial_sum), residual)
        result: tuple[Tensor, Tensor] = self._fused(partial_sum, residual, self)
        return result
