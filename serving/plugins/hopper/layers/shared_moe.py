"""The MoE block of Qwen3-Omni's talker: BF16 experts beside a gated shared expert."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.moe.bf16 import MAX_TOKENS, Bf16Experts, Bf16Moe


def has_shared_bf16_experts(module: Any) -> bool:
    """Whether `module` contains a block for `SharedBf16Moe`. Backends other than Triton reorder the weights."""
    blocks = (each for each in module.modules() if type(each).__name__ == "Qwen3MoeSparseMoeBlock")
    return any(block.shared_expert is not None and _backend(block) == "TRITON" for block in blocks)


def _backend(block: Any) -> str | None:
    backend = getattr(block.experts.routed_experts.quant_method, "unquantized_backend", None)
    return None if backend is None else str(backend.name)


class SharedBf16Moe:
    """Small batches take three launches, and others vLLM's block."""

    def __init__(self, block: Any) -> None:
        runner, shared, self._block = block.experts, block.shared_expert, block
        require(runner.moe_config.tp_size == runner.moe_config.ep_size == 1, "sharded BF16 experts")
        routed, linears = runner.routed_experts, (shared.gate_up_proj, shared.down_proj, block.shared_expert_gate)
        self._weights = Bf16Experts(routed.w13_weight, routed.w2_weight, *(linear.weight for linear in linears))
        require_bf16(*self._weights)
        _, hidden, intermediate = routed.w2_weight.shape
        self._experts = Bf16Moe(hidden, intermediate, shared.down_proj.weight.shape[1], runner.router.top_k)
        require(self._experts.is_supported, "BF16 experts of this shape")
        self._router = Router.softmax(runner)
        self.kernels = self._router.kernels + self._experts.kernels

    def __call__(self, hidden: Tensor) -> Tensor:
        """`hidden` and the result are BF16 [tokens, hidden_size]."""
        if len(hidden) <= MAX_TOKENS and (routing := self._router.route_small_batch(hidden)):
            return self._experts.run(hidden, *routing, self._weights)
        output: Tensor = self._block(hidden)
        return output
