"""A gated activation, for a projection whose own kernel applies none."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.sizes import cdiv

_THREADS = 256


@dataclass(frozen=True)
class ActAndMul:
    activation: Activation

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel("act_and_mul", _THREADS, defines(ACTIVATION=self.activation.name, THREADS=_THREADS))

    def run(self, x: Tensor) -> Tensor:
        """Returns BF16 [tokens, size]. `x` is BF16 [tokens, 2 * size], with the gate first, and 8 divides the size."""
        output = x.new_empty(x.shape[0], x.shape[1] // 2)
        vectors = output.numel() // 8
        self.kernel.launch(
            (cdiv(vectors, _THREADS), 1),
            input=x.contiguous(),
            output=output,
            row_vectors=output.shape[1] // 8,
            total_vectors=vectors,
        )
        return output
