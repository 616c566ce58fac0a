"""PyTorch in place of the fused layers' kernels, and of the attention backend's, which the stand-in GPU lacks."""

import contextlib
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.models import gemma4

from serving.plugins.hopper.step.attention import Attention
from serving.plugins.hopper.step.cache import Cache
from serving.plugins.hopper.step.heads import Heads
from serving.plugins.hopper.step.norms import Norms
from serving.plugins.hopper.step.unquantized import Unquantized
from testkit.layers import reference_ops as reference
from tests.gpu.kernel_cases import softmax_choice


def install():
    torch.cuda.stream, torch.cuda.is_current_stream_capturing = contextlib.nullcontext, lambda: False
    Norms.apply = lambda *args, **kwargs: tuple(each.bfloat16() for each in reference.norms(*args, **kwargs))
    Unquantized.multiply = lambda *args: reference.unquantized(*args).bfloat16()
    Heads.prepare = _prepare
    Attention.plan = lambda _kernel, starts, lengths, _rows: (starts, lengths)
    Attention.attend = lambda kernel, plan, *rest: reference.attention(kernel, *plan, *rest).bfloat16()
    FusedTopKRouter._compute_routing = lambda router, _, logits, *__, **___: softmax_choice(
        logits, torch.eye(logits.shape[1]), router.top_k, router.renormalize
    )
    gemma4.GateLinear.forward = lambda gate, x: (x.float() @ gate.weight.float().T, None)
    gemma4.gemma4_fused_routing_kernel_triton = lambda *args, **_: gemma4.gemma4_routing_function_torch(*args)


def install_backend(layer):
    """It reads its settings from vLLM's own objects, and not from the plugin's."""
    impl, fp8 = layer.impl, layer.kv_cache_dtype == "fp8"
    window = getattr(impl, "causal_impl", impl).sliding_window[0] + 1
    shape = SimpleNamespace(keys=impl.num_kv_heads, scale=impl.scale, window=window)

    def forward(_layer, queries, _keys, _values, pages, metadata, output, **_):
        queries = queries.float() * (layer._q_scale if queries.itemsize == 1 else 1)
        batch = (metadata.query_start_loc, metadata.seq_lens, queries, Cache(pages, layer._k_scale, layer._v_scale))
        output.copy_(reference.attention(shape, *batch, metadata.block_table).view_as(output))

    def update(_layer, keys, values, pages, slots):
        _write(Cache(pages, layer._k_scale, layer._v_scale), slots, keys, values, fp8)

    impl.forward, impl.do_kv_cache_update = forward, update


def _write(cache, slots, keys, values, fp8):
    page_tokens = cache.pages.shape[2]
    for half, new, scale in zip(cache.pages.chunk(2, -1), (keys, values), cache[1:], strict=True):
        rounded = reference.stored(new.float(), scale if fp8 else None)
        half[slots // page_tokens, :, slots % page_tokens] = rounded.view(half.dtype)


def _prepare(kernel, projected, positions, angles, weights, cache, slots, query_scale):
    queries, keys, values = reference.heads(kernel, projected, positions, angles, weights)
    _write(cache, slots, keys, values, kernel.fp8)
    return reference.stored(queries, query_scale)
