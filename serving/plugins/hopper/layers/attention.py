"""Self-attention blocks, from the QKV projection to the output projection, on vLLM's KV cache and metadata."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.layers.linear import ColumnLinear, RowLinear
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.attention.decode import MAX_ROWS, DecodeAttention, SplitKvPlan
from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNormRope

# These share one KV cache layout, and accept a cache that is already written.
_BACKENDS = ("FlashAttentionImpl", "TritonAttentionImpl")
_IS_FP8 = {"auto": False, "bfloat16": False, "fp8": True, "fp8_e4m3": True}

PlanCache = dict[Hashable, SplitKvPlan]
"""Lasts for one step, so that layers with the same shape and metadata share a plan."""


class Attention(ABC):
    """The interface between a decoder layer and its attention block."""

    kernels: list[Kernel]

    @abstractmethod
    def __call__(self, positions: Tensor, hidden: Tensor, plans: PlanCache) -> Tensor:
        """Writes the KV cache and returns the all-reduced output. It and `hidden` are BF16 [tokens, hidden_size]."""


class GqaAttention(Attention):
    """GQA with QK-norm and RoPE.

    With `use_decode_kernel`, decode-only batches run on Patchbay's kernel. All others run on the layer's backend.
    """

    def __init__(self, block: Any, *, use_decode_kernel: bool) -> None:
        layer, self._block, self._use_decode_kernel = block.attn, block, use_decode_kernel
        _require_standard_attention(layer)
        shape, fp8 = (layer.head_size, layer.num_heads, layer.num_kv_heads), _IS_FP8[layer.kv_cache_dtype]
        self._decode = DecodeAttention(*shape, layer.impl.scale, fp8, layer.sliding_window or 0)
        require(self._decode.is_supported, "this head size or GQA group size")
        require_bf16(block.q_norm.weight, block.k_norm.weight)
        sections = _mrope_sections(block.rotary_emb, layer.head_size)
        self._rope = QkNormRope(*shape, block.q_norm.variance_epsilon, fp8, hasattr(block, "v_norm"), sections)
        self._qkv, self._out = ColumnLinear(block.qkv_proj), RowLinear(block.o_proj)
        self.kernels = [self._rope.kernel, *self._decode.kernels, *self._qkv.kernels, *self._out.kernels]

    def __call__(self, positions: Tensor, hidden: Tensor, plans: PlanCache) -> Tensor:
        block, layer, context = self._block, self._block.attn, get_forward_context()
        metadata, slots = context.attn_metadata[layer.layer_name], context.slot_mapping.get(layer.layer_name)
        cache, rope = KvCache(layer.kv_cache, layer._k_scale, layer._v_scale), self._rope
        if slots is None or not cache.supports(rope.num_kv_heads, rope.head_size, rope.fp8):
            result: Tensor = block(positions, hidden)
            return result

        rows, weights = hidden.shape[0], (block.q_norm.weight, block.k_norm.weight)
        decode = (
            self._use_decode_kernel and metadata.max_query_len == 1 and rows <= MAX_ROWS and metadata.causal is True
        )
        plan = self._plan(plans, metadata, rows) if decode else None
        query_scale = None if decode or layer.query_quant is None else layer._q_scale
        cos_sin = block.rotary_emb.cos_sin_cache
        queries = rope.run(self._qkv(hidden), positions, cos_sin, weights, cache, slots, query_scale)
        if plan is not None:
            return self._out(self._decode.run(plan, queries, cache, metadata.block_table))
        output = hidden.new_empty(queries.shape)
        layer.impl.forward(layer, queries, None, None, cache.pages, metadata, output=output)
        return self._out(output.view(rows, -1))

    def _plan(self, plans: PlanCache, metadata: Any, rows: int) -> SplitKvPlan:
        query_start_loc, seq_lens = metadata.query_start_loc, metadata.seq_lens
        if (key := (self._decode, query_start_loc.data_ptr(), seq_lens.data_ptr())) not in plans:
            plans[key] = self._decode.plan(query_start_loc, seq_lens, rows)
        return plans[key]


def _mrope_sections(rotary: Any, head_size: int) -> tuple[int, int]:
    """Returns the number of M-RoPE frequencies for height and for width, which are 0 for plain RoPE."""
    whole_head = rotary.is_neox_style and rotary.cos_sin_cache.shape[1] == head_size
    require(whole_head and rotary.cos_sin_cache.dtype == torch.bfloat16, "this RoPE variant")
    if type(rotary).forward_native is RotaryEmbedding.forward_native:
        return 0, 0
    is_mrope = type(rotary).forward_native is MRotaryEmbedding.forward_native
    require(is_mrope and rotary.mrope_interleaved and len(rotary.mrope_section) == 3, "this RoPE variant")
    return rotary.mrope_section[1], rotary.mrope_section[2]


def _require_standard_attention(layer: Any) -> None:
    impls = layer.impl.get_impl_variants()
    require(all(type(impl).__name__ in _BACKENDS for impl in impls), f"the {layer.attn_backend.get_name()} backend")
    require(not any(impl.logits_soft_cap for impl in impls), "a soft cap on attention logits")
    require(layer.attn_type == "decoder", f"{layer.attn_type} attention")
    require(layer.kv_sharing_target_layer_name is None, "KV sharing")
    require(layer.kv_cache_dtype in _IS_FP8, f"a KV cache in {layer.kv_cache_dtype}")
    scales = (layer._q_scale, layer._k_scale, layer._v_scale)
    require(all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in scales), "per-head KV cache scales")
