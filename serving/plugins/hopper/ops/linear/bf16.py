"""A BF16 linear layer with an optional gated activation: one GEMV launch for a few tokens, and cuBLAS for more."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear.act_and_mul import ActAndMul
from serving.plugins.hopper.ops.sizes import cdiv

MAX_GEMV_TOKENS = 8
_MIN_WARPS, _MAX_WARPS, _BATCH = 4, 16, 4


@dataclass(frozen=True)
class Bf16Linear:
    """With a gated activation, the first half of the rows is the gate."""

    rows: int
    columns: int
    activation: Activation = Activation.NONE

    @property
    def is_supported(self) -> bool:
        return self.rows % 16 == 0 and self.columns % 32 == 0

    @cached_property
    def _gemv(self) -> Kernel:
        warps = min(max(cdiv(self.columns, 32 * _BATCH), _MIN_WARPS), _MAX_WARPS)
        settings = defines(ACTIVATION=self.activation.name, COLUMNS=self.columns, WARPS=warps, BATCH=_BATCH)
        return Kernel("bf16_gemv", 32 * warps, settings)

    @cached_property
    def _act_and_mul(self) -> ActAndMul:
        return ActAndMul(self.activation)

    @property
    def kernels(self) -> list[Kernel]:
        return [self._gemv, self._act_and_mul.kernel] if self.activation.gated else [self._gemv]

    def run(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns BF16 [tokens, rows], or [tokens, rows / 2] if gated.

        x: BF16 [tokens, columns]
        weight: BF16 [rows, columns]
        """
        tokens, size = x.shape[0], self.rows // (1 + self.activation.gated)
        if tokens > MAX_GEMV_TOKENS:
            product = functional.linear(x, weight)
            return self._act_and_mul.run(product) if self.activation.gated else product
        output = x.new_empty(tokens, size)
        self._gemv.launch((self.rows // 16, 1), input=x, weights=weight, output=output, tokens=tokens, output_size=size)
        return output
