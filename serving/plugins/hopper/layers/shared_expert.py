"""An MLP that every token takes, at the same time as its routed experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from serving.plugins.hopper.layers.linear import Mlp
from serving.plugins.hopper.layers.overlap import SideStream
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.moe.gemv import MoeGemv
from serving.plugins.hopper.ops.moe.shared import AddSharedExpert


class SharedExpert:
    """The sigmoid of a `gate` layer scales its output. Both methods return the sum of all experts' outputs."""

    def __init__(self, mlp: Any, gate: Any = None, *, any_format: bool = False) -> None:
        self._mlp, self._gate = Mlp(mlp, deferred=True, any_format=any_format), gate
        self._add, self._side_stream = AddSharedExpert(mlp.down_proj.output_size), SideStream()
        require(self._add.is_supported, "a shared expert of this shape")
        if gate is not None:
            require(gate.bias is None, "a bias")
            require_bf16(gate.weight)
        # Patchbay's GEMVs let the next kernel start only after their own PDL wait, which `between` relies on.
        self.can_interleave = self._mlp.up.has_own_kernels and self._mlp.down.has_own_kernels
        self.kernels = [self._add.kernel, *self._mlp.kernels]

    def beside(self, routed_experts: Callable[[], Tensor], hidden: Tensor) -> Tensor:
        """On a second stream."""
        shared, routed = self._side_stream.overlap(len(hidden), lambda: self._mlp(hidden), routed_experts)
        return self._sum(routed, shared, hidden)

    def between(self, routed_experts: MoeGemv, hidden: Tensor) -> Tensor:
        """Each routed GEMV starts as this expert's ends, which is faster than forking and joining streams."""
        up, routed = self._mlp.up, torch.empty_like(hidden)
        product = up.start(hidden)
        activated = routed_experts.up(hidden)
        shared = self._mlp.down(up.finish(product))
        routed_experts.down(activated, routed)
        return self._sum(routed, shared, hidden)

    def _sum(self, routed: Tensor, shared: Tensor, hidden: Tensor) -> Tensor:
        return self._add.run(routed, shared, hidden, None if self._gate is None else self._gate.weight)
