"""All that lies between two blocks of a layer, in one launch: norms, and the addition to the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.runtime import Variant
from serving.plugins.hopper.tiling import defines

MOST_HIDDEN = 8192


@dataclass(frozen=True)
class Norms:
    """Two branches each have a norm of their own. With `sandwich`, so does whatever is added to the stream."""

    hidden: int
    epsilon: float
    branches: int = 1
    sandwich: bool = False
    outputs: int = 1

    @cached_property
    def variant(self) -> Variant:
        settings = defines(
            HIDDEN=self.hidden,
            EPSILON=repr(self.epsilon),
            BRANCHES=self.branches,
            SANDWICH=int(self.sandwich),
            OUTPUTS=self.outputs,
        )
        return Variant("norms", -(-self.hidden // 256) * 32, settings)

    def apply(
        self,
        residual: Tensor,
        branches: Sequence[Tensor],
        weights: Sequence[Tensor],
        stream_gain: Tensor | None = None,
        last_gain: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """The new stream, and then each output. All is contiguous BF16, and the weights are in their order of use."""
        stream = residual.new_empty(residual.shape) if branches else residual
        outputs = residual.new_empty(self.outputs, *residual.shape)
        inputs = (*(*branches, None, None)[:2], *(*weights, None, None, None)[:4])
        self.variant.launch((residual.shape[0], 1), residual, *inputs, stream_gain, last_gain, stream, outputs)
        return stream, *outputs.unbind()
