"""Puts the one-launch router in place of vLLM's gate and top-k, for small batches of a layer that has nothing else."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from serving.plugins.hopper.router import MOST_TOKENS, Router
from serving.plugins.hopper.runtime import load_variants


def is_plain(runner: Any) -> bool:
    """Whether vLLM's runner does no more than a BF16 gate, a softmax top-k and the routed experts."""
    gate, router, config = runner.gate, runner.router, runner.moe_config
    return (
        type(gate) in (GateLinear, ReplicatedLinear)
        and type(gate.quant_method) is UnquantizedLinearMethod
        and gate.weight.dtype == torch.bfloat16
        and gate.weight.shape == (router.global_num_experts, config.hidden_dim)
        and gate.bias is None
        and type(router) is FusedTopKRouter
        and router.scoring_func == "softmax"
        and router.eplb_state is None
        and runner.shared_experts is None
        and runner.shared_expert_gate is None
        and config.dp_size == config.pcp_size == 1
        and not config.is_sequence_parallel
    )


def padding_marks(tokens: int) -> Tensor | None:
    marks = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return marks if marks is not None and len(marks) >= tokens else None


def fuse_router(runner: Any) -> bool:
    """Whether the layer is one that it covers."""
    if not is_plain(runner):
        return False
    experts, hidden_size = runner.gate.weight.shape
    router = Router(experts, hidden_size, runner.router.top_k, runner.router.renormalize)
    if not router.is_covered:
        return False
    load_variants([router.variant])

    def forward(hidden: Tensor, *others: Any) -> Any:
        # vLLM sets `capture_fn` later, when it is asked to return the routed experts.
        if not 0 < len(hidden) <= MOST_TOKENS or runner.router.capture_fn is not None:
            return type(runner)._forward_impl(runner, hidden, *others)
        runner.routed_experts._ensure_moe_quant_config_init()
        hidden = hidden.contiguous()
        weights, ids = router.choose(hidden, runner.gate.weight.contiguous(), padding_marks(len(hidden)))
        return runner.routed_experts.forward_modular(x=hidden, topk_weights=weights, topk_ids=ids)

    runner._forward_impl = forward
    return True
