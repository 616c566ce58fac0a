"""BF16 SiLU experts and a gated shared expert, in two launches. Each token reads its own experts' weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel

# With more tokens, a grouped GEMM that reads each expert once is faster.
MAX_TOKENS = 8
_UP_WARPS, _DOWN_WARPS = 8, 4
# A lane holds its part of a row in registers.
_MAX_HIDDEN, _MAX_ACTIVATED = 2048, 4096


class Bf16Experts(NamedTuple):
    """The gate's rows come before the up projection's."""

    gate_up: Tensor  # [experts, 2 * intermediate, hidden]
    down: Tensor  # [experts, hidden, intermediate]
    shared_gate_up: Tensor  # [2 * shared_intermediate, hidden]
    shared_down: Tensor  # [hidden, shared_intermediate]
    shared_gate: Tensor  # [1, hidden], whose sigmoid scales the shared expert


@dataclass(frozen=True)
class Bf16Moe:
    hidden: int
    intermediate: int
    shared_intermediate: int
    top_k: int

    @property
    def is_supported(self) -> bool:
        activated = self.top_k * self.intermediate + self.shared_intermediate
        aligned = self.hidden % 256 == activated % 256 == self.intermediate % 8 == 0
        small = self.hidden <= _MAX_HIDDEN and activated <= _MAX_ACTIVATED and self.top_k <= 32
        return aligned and small and self.shared_intermediate % self.intermediate == 0

    @cached_property
    def kernels(self) -> list[Kernel]:
        slices = self.shared_intermediate // self.intermediate
        shape = defines(HIDDEN=self.hidden, INTERMEDIATE=self.intermediate, TOP_K=self.top_k, SHARED_SLICES=slices)
        warps = {"bf16_moe_up": _UP_WARPS, "bf16_moe_down": _DOWN_WARPS}
        return [Kernel(name, 32 * count, shape + defines(WARPS=count)) for name, count in warps.items()]

    def run(self, hidden: Tensor, router_weights: Tensor, ids: Tensor, experts: Bf16Experts) -> Tensor:
        """Returns BF16 [tokens, hidden].

        hidden: BF16 [tokens, hidden]
        router_weights: float32 [tokens, top_k]
        ids: int32 [tokens, top_k]. An id of -1 needs a weight of 0
        """
        (up, down), tokens = self.kernels, hidden.shape[0]
        choices = self.top_k + self.shared_intermediate // self.intermediate
        activated, output = hidden.new_empty(tokens, choices, self.intermediate), hidden.new_empty(hidden.shape)
        up.launch(
            (self.intermediate // _UP_WARPS, choices, tokens),
            hidden=hidden,
            ids=ids,
            router_weights=router_weights,
            routed=experts.gate_up,
            shared=experts.shared_gate_up,
            shared_gate=experts.shared_gate,
            activated=activated,
        )
        down.launch(
            (self.hidden // _DOWN_WARPS, tokens),
            activated=activated,
            ids=ids,
            routed=experts.down,
            shared=experts.shared_down,
            output=output,
        )
        return output
