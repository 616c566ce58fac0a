"""Adds a shared expert's output to the routed experts'."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv


@dataclass(frozen=True)
class AddSharedExpert:
    hidden: int

    @property
    def is_supported(self) -> bool:
        return self.hidden % 8 == 0 and self.kernel.threads <= 1024

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel("add_shared_expert", cdiv(self.hidden, 256) * 32, defines(HIDDEN=self.hidden))

    def run(self, routed: Tensor, shared: Tensor, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
        """Returns `routed + shared`, or `routed + sigmoid(hidden @ gate.T) * shared`.

        routed, shared, hidden: BF16 [tokens, hidden]
        gate: BF16 [1, hidden]
        """
        output = routed.new_empty(routed.shape)
        self.kernel.launch((len(routed), 1), routed=routed, shared=shared, input=hidden, gate=gate, output=output)
        return output
