"""A BF16 layer with its activation: one launch for a few tokens, and cuBLAS for more."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.runtime import Variant
from serving.plugins.hopper.tiling import Activation, defines

MOST_TOKENS = 8
_WARPS, _BATCH = 16, 4
_GATE_THREADS = 256


@dataclass(frozen=True)
class Unquantized:
    """With a gated activation, the first half of the rows is the gate."""

    rows: int
    columns: int
    activation: Activation = Activation.NONE

    @property
    def is_covered(self) -> bool:
        return self.rows % 16 == 0 and self.columns % 32 == 0

    @cached_property
    def variants(self) -> list[Variant]:
        kind = defines(ACTIVATION=self.activation.name)
        settings = defines(COLUMNS=self.columns, WARPS=_WARPS, BATCH=_BATCH)
        gate = Variant("gate", _GATE_THREADS, kind + defines(THREADS=_GATE_THREADS))
        return [Variant("unquantized", 32 * _WARPS, kind + settings), *[gate] * self.activation.gated]

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """Both are contiguous."""
        tokens, outputs = x.shape[0], self.rows // (1 + self.activation.gated)
        if tokens > MOST_TOKENS and not self.activation.gated:
            return functional.linear(x, weight)
        output = x.new_empty(tokens, outputs)
        if tokens <= MOST_TOKENS:
            self.variants[0].launch((self.rows // 16, 1), x, weight, output, tokens, outputs)
        else:
            count = output.numel() // 8
            grid = (-(-count // _GATE_THREADS), 1)
            self.variants[1].launch(grid, functional.linear(x, weight), output, outputs // 8, count)
        return output
