"""Fused residual add and RMSNorm: everything between two sublayers of a decoder layer, in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv

MAX_HIDDEN = 8192


@dataclass(frozen=True)
class AddRmsNorm:
    """Adds `branches` (0 to 2) tensors to the residual, and returns `outputs` differently weighted norms of the sum.

    Two branches are each normalized before they are summed. With `sandwich`, the update is normalized before the add.
    """

    hidden: int
    epsilon: float
    branches: int = 1
    sandwich: bool = False
    outputs: int = 1

    @cached_property
    def kernel(self) -> Kernel:
        settings = defines(
            HIDDEN=self.hidden,
            EPSILON=repr(self.epsilon),
            BRANCHES=self.branches,
            SANDWICH=int(self.sandwich),
            OUTPUTS=self.outputs,
        )
        return Kernel("add_rms_norm", cdiv(self.hidden, 256) * 32, settings)

    def run(
        self,
        residual: Tensor,
        branches: Sequence[Tensor],
        weights: Sequence[Tensor],
        residual_scale: Tensor | None = None,
        last_output_scale: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the new residual and then each output, all BF16 [tokens, hidden].

        residual, branches: BF16 [tokens, hidden]
        weights: up to four of BF16 [hidden], in the order in which the norms apply
        residual_scale, last_output_scale: BF16 scalars that multiply the new residual and the last output
        """
        new_residual = residual.new_empty(residual.shape) if branches else residual
        outputs = residual.new_empty(self.outputs, *residual.shape)
        branch0, branch1 = (*branches, None, None)[:2]
        weight0, weight1, weight2, weight3 = (*weights, None, None, None)[:4]
        self.kernel.launch(
            (residual.shape[0], 1),
            residual=residual,
            branch0=branch0,
            branch1=branch1,
            weight0=weight0,
            weight1=weight1,
            weight2=weight2,
            weight3=weight3,
            residual_scale=residual_scale,
            last_output_scale=last_output_scale,
            new_residual=new_residual,
            outputs=outputs,
        )
        return new_residual, *outputs.unbind()
