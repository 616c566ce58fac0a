"""A softmax top-k router. Small batches take one fused launch, and others vLLM's gate and router."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.moe.router import MAX_TOKENS, RouterTopK


class SoftmaxRouter:
    """The caller asserts that `runner.router` is a softmax top-k of `gate`'s logits, times `expert_scales`."""

    def __init__(self, runner: Any, gate: Any, *, renormalize: bool, expert_scales: Tensor | None = None) -> None:
        self._runner, self._gate, self._expert_scales = runner, gate, expert_scales
        require(isinstance(gate.quant_method, UnquantizedLinearMethod) and gate.bias is None, "this router gate")
        require_bf16(gate.weight, *([] if expert_scales is None else [expert_scales]))
        experts, hidden_size = runner.router.global_num_experts, runner.moe_config.hidden_dim
        require(gate.weight.shape == (experts, hidden_size), "a router gate of this shape")
        require(runner.router.eplb_state is None, "expert load balancing")
        self._topk = RouterTopK(experts, hidden_size, runner.router.top_k, renormalize)
        require(self._topk.is_supported, "a router this large")
        self.kernels = [self._topk.kernel]

    @classmethod
    def from_runner(cls, runner: Any) -> "SoftmaxRouter":
        """For a runner that holds its own gate and vLLM's default router."""
        router = runner.router
        require(type(router) is FusedTopKRouter and router.scoring_func == "softmax", "this routing method")
        require(type(runner.gate) in (GateLinear, ReplicatedLinear), "this router gate")
        require(type(runner.gate.quant_method) is UnquantizedLinearMethod, "this router gate")
        return cls(runner, runner.gate, renormalize=router.renormalize)

    def __call__(self, hidden: Tensor, gate_input: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the routing weights and the expert ids, both [tokens, top_k]."""
        routing = self.route_small_batch(gate_input)
        return routing or self._runner.router.select_experts(hidden, self._gate(gate_input)[0])

    def route_small_batch(self, gate_input: Tensor) -> tuple[Tensor, Tensor] | None:
        """Runs the fused kernel, or returns None for a batch that needs vLLM's router."""
        tokens = gate_input.shape[0]
        # vLLM sets `capture_fn` after loading, when it is asked to return the routed experts.
        if not 0 < tokens <= MAX_TOKENS or self._runner.router.capture_fn is not None:
            return None
        return self._topk.run(gate_input.contiguous(), self._gate.weight, _padding_mask(tokens), self._expert_scales)


def _padding_mask(tokens: int) -> Tensor | None:
    mask = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return mask if mask is not None and len(mask) >= tokens else None
