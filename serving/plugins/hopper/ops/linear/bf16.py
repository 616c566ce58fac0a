"""A BF16 linear layer with an optional gated activation: one GEMV launch for a few tokens, and cuBLAS for more."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.sizes import cdiv

MAX_GEMV_TOKENS = 8
_WARPS, _BATCH = 16, 4
_ACTIVATION_THREADS = 256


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
        settings = defines(ACTIVATION=self.activation.name, COLUMNS=self.columns, WARPS=_WARPS, BATCH=_BATCH)
        return Kernel("bf16_gemv", 32 * _WARPS, settings)

    @cached_property
    def _act_and_mul(self) -> Kernel:
        settings = defines(ACTIVATION=self.activation.name, THREADS=_ACTIVATION_THREADS)
        return Kernel("act_and_mul", _ACTIVATION_THREADS, settings)

    @property
    def kernels(self) -> list[Kernel]:
        return [self._gemv, self._act_and_mul] if self.activation.gated else [self._gemv]

    def run(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns BF16 [tokens, rows], or [tokens, rows / 2] if gated.

        x: BF16 [tokens, columns]
        weight: BF16 [rows, columns]
        """
        tokens, size = x.shape[0], self.rows // (1 + self.activation.gated)
        if tokens > MAX_GEMV_TOKENS and not self.activation.gated:
            return functional.linear(x, weight)
        output = x.new_empty(tokens, size)
        if tokens <= MAX_GEMV_TOKENS:
            grid = (self.rows // 16, 1)
            self._gemv.launch(grid, input=x, weights=weight, output=output, tokens=tokens, output_size=size)
        else:
            vectors = output.numel() // 8
            self._act_and_mul.launch(
                (cdiv(vectors, _ACTIVATION_THREADS), 1),
                input=functional.linear(x, weight),
                output=output,
                row_vectors=size // 8,
                total_vectors=vectors,
            )
        return output
