"""PyTorch replacements for vLLM's own routing and attention kernels, which the fake GPU lacks."""

import contextlib
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner import shared_experts
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.models import gemma4

from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from testkit.layers import reference_ops as reference
from tests.plugins.attention_emulation import write_cache


def install():
    torch.cuda.stream, torch.cuda.is_current_stream_capturing = contextlib.nullcontext, lambda: False
    FusedTopKRouter._compute_routing = lambda router, _, logits, *__, **___: reference.softmax_topk(
        logits, torch.eye(logits.shape[1]), router.top_k, router.renormalize
    )
    marlin_utils.get_marlin_workspace = lambda _device: None
    GroupedTopKRouter._compute_routing = _grouped_topk
    # A shared expert then runs on the main stream.
    shared_experts.aux_stream = lambda: None
    gemma4.GateLinear.forward = lambda gate, x: (x.float() @ gate.weight.float().T, None)
    gemma4.gemma4_fused_routing_kernel_triton = lambda *args, **_: gemma4.gemma4_routing_function_torch(*args)


def _grouped_topk(router, _hidden, logits, *_, **__):
    op = SimpleNamespace(top_k=router.top_k, sigmoid=router.scoring_func == "sigmoid", renormalize=router.renormalize)
    op.scale = router.routed_scaling_factor
    return reference.select_topk(op, logits, bias=router.e_score_correction_bias)


def install_bf16_experts(block):
    """Emulates Triton's experts, between vLLM's own router and shared expert."""
    runner = block.experts

    def forward(hidden):
        weights, ids = runner.router.select_experts(hidden, hidden.float() @ block.gate.weight.float().T)
        gate, up = torch.einsum("tkih,th->tki", runner.routed_experts.w13_weight[ids].float(), hidden.float()).chunk(
            2, 2
        )
        activated = torch.nn.functional.silu(gate) * up * weights[:, :, None]
        routed = torch.einsum("tkhi,tki->th", runner.routed_experts.w2_weight[ids].float(), activated)
        return (routed + block.shared_expert(hidden)).to(hidden.dtype)

    block.forward = forward


def install_backend(layer):
    """Emulates the layer's attention backend, with settings from vLLM's own objects and not from the plugin's."""
    impl, fp8 = layer.impl, layer.kv_cache_dtype == "fp8"
    window = getattr(impl, "causal_impl", impl).sliding_window[0] + 1
    shape = SimpleNamespace(num_kv_heads=impl.num_kv_heads, scale=impl.scale, window=window)

    def forward(_layer, queries, _keys, _values, pages, metadata, output, **_):
        queries = queries.float() * (layer._q_scale if queries.itemsize == 1 else 1)
        batch = (metadata.query_start_loc, metadata.seq_lens, queries, KvCache(pages, layer._k_scale, layer._v_scale))
        output.copy_(reference.attention(shape, *batch, metadata.block_table).view_as(output))

    def update(_layer, keys, values, pages, slots):
        write_cache(KvCache(pages, layer._k_scale, layer._v_scale), slots, keys, values, fp8)

    impl.forward, impl.do_kv_cache_update = forward, update
