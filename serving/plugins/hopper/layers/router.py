"""A top-k router. Small batches take Patchbay's kernels, and others vLLM's gate and router."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.moe.router import RouterTopK


class Router:
    """The caller asserts that `runner.router` does with `gate`'s logits what `RouterTopK` does with these settings."""

    def __init__(
        self,
        runner: Any,
        gate: Any,
        *,
        renormalize: bool,
        sigmoid: bool = False,
        scale: float = 1.0,
        expert_scales: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        self._runner, self._gate, self._expert_scales, self._bias = runner, gate, expert_scales, bias
        require(isinstance(gate.quant_method, UnquantizedLinearMethod) and gate.bias is None, "this router gate")
        require_bf16(gate.weight, *([] if expert_scales is None else [expert_scales]))
        require(bias is None or bias.dtype == torch.float32, "a router bias that is not float32")
        experts, hidden_size = runner.router.global_num_experts, runner.moe_config.hidden_dim
        require(gate.weight.shape == (experts, hidden_size), "a router gate of this shape")
        require(runner.router.eplb_state is None, "expert load balancing")
        self._topk = RouterTopK(experts, hidden_size, runner.router.top_k, renormalize, sigmoid, scale)
        require(self._topk.is_supported, "a router this large")
        self.kernels = self._topk.kernels

    @classmethod
    def softmax(cls, runner: Any) -> "Router":
        """For a runner that holds its own gate and vLLM's default router."""
        router = runner.router
        require(type(router) is FusedTopKRouter and router.scoring_func == "softmax", "this routing method")
        return cls(runner, _own_gate(runner), renormalize=router.renormalize)

    @classmethod
    def biased_sigmoid(cls, runner: Any) -> "Router":
        """For a runner that holds its own gate and routes as DeepSeek-V3 does, with all experts in one group."""
        router, kind = runner.router, type(runner.router).__name__
        is_grouped = kind == "GroupedTopKRouter" and router.num_expert_group == 1
        is_plain = kind == "FusedTopKBiasRouter" and router.bias_vl is None and router._hash_indices_table is None
        require((is_grouped or is_plain) and router.scoring_func == "sigmoid", "this routing method")
        require(not router.num_fused_shared_experts, "shared experts among the routed ones")
        scale, bias = float(router.routed_scaling_factor), router.e_score_correction_bias
        return cls(runner, _own_gate(runner), renormalize=router.renormalize, sigmoid=True, scale=scale, bias=bias)

    def __call__(self, hidden: Tensor, gate_input: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the routing weights and the expert ids, both [tokens, top_k]."""
        routing = self.route_small_batch(gate_input)
        return routing or self._runner.router.select_experts(hidden, self._gate(gate_input)[0])

    def route_small_batch(self, gate_input: Tensor) -> tuple[Tensor, Tensor] | None:
        """Runs the kernels, or returns None for a batch that needs vLLM's router."""
        tokens = gate_input.shape[0]
        # vLLM sets `capture_fn` after loading, when it is asked to return the routed experts.
        if not 0 < tokens <= self._topk.max_tokens or self._runner.router.capture_fn is not None:
            return None
        padding = _padding_mask(tokens)
        return self._topk.run(gate_input.contiguous(), self._gate.weight, padding, self._expert_scales, self._bias)


def _own_gate(runner: Any) -> Any:
    require(type(runner.gate) in (GateLinear, ReplicatedLinear), "this router gate")
    require(type(runner.gate.quant_method) is UnquantizedLinearMethod, "this router gate")
    return runner.gate


def _padding_mask(tokens: int) -> Tensor | None:
    mask = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return mask if mask is not None and len(mask) >= tokens else None
