"""A model's attention block, between its two projections, on vLLM's cache and its metadata."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from serving.plugins.hopper.step.attention import MOST_ROWS, Attention, Plan
from serving.plugins.hopper.step.cache import Cache
from serving.plugins.hopper.step.heads import Heads
from serving.plugins.hopper.step.vllm_parts import Linear, require

# They share a layout of the cache, and take one that is already written.
_BACKENDS = ("FlashAttentionImpl", "TritonAttentionImpl")
_IS_FP8 = {"auto": False, "bfloat16": False, "fp8": True, "fp8_e4m3": True}


@dataclass
class Step:
    """What the layers of one step hand on, beside their results."""

    plans: dict[tuple[Attention, int, int], Plan] = field(default_factory=dict)
    normalized: tuple[Tensor, Tensor] | None = None
    """A layer's result, and what the next layer's first norm makes of it."""


def _spatial_frequencies(rotary: Any, size: int) -> tuple[int, int]:
    whole = rotary.is_neox_style and rotary.cos_sin_cache.shape[1] == size
    require(whole and rotary.cos_sin_cache.dtype == torch.bfloat16, "this rotary embedding")
    if type(rotary).forward_native is RotaryEmbedding.forward_native:
        return 0, 0
    is_mrope = type(rotary).forward_native is MRotaryEmbedding.forward_native
    require(is_mrope and rotary.mrope_interleaved and len(rotary.mrope_section) == 3, "this rotary embedding")
    return rotary.mrope_section[1], rotary.mrope_section[2]


def _require_plain(layer: Any) -> None:
    variants = getattr(layer.impl, "get_impl_variants", lambda: [layer.impl])()
    require(all(type(each).__name__ in _BACKENDS for each in variants), f"the {layer.attn_backend.get_name()} backend")
    require(not any(each.logits_soft_cap for each in variants), "a soft cap in attention")
    require(layer.attn_type == "decoder" and layer.kv_sharing_target_layer_name is None, "this kind of attention")
    require(layer.kv_cache_dtype in _IS_FP8, f"a cache in {layer.kv_cache_dtype}")
    scales = (layer._q_scale, layer._k_scale, layer._v_scale)
    require(all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in scales), "a scale for each head")


class FusedAttention:
    """With `decodes`, batches of single tokens take Patchbay's attention. All others take the layer's backend."""

    def __init__(self, block: Any, *, decodes: bool) -> None:
        layer, self._block, self._decodes = block.attn, block, decodes
        _require_plain(layer)
        shape, fp8 = (layer.head_size, layer.num_heads, layer.num_kv_heads), _IS_FP8[layer.kv_cache_dtype]
        self._attention = Attention(*shape, layer.impl.scale, fp8, layer.sliding_window or 0)
        require(self._attention.is_covered, "heads of this shape")
        spatial = _spatial_frequencies(block.rotary_emb, layer.head_size)
        self._heads = Heads(*shape, block.q_norm.variance_epsilon, fp8, hasattr(block, "v_norm"), spatial)
        self._qkv, self._out = Linear(block.qkv_proj), Linear(block.o_proj)
        self.variants = [self._heads.variant, *self._attention.variants, *self._qkv.variants, *self._out.variants]

    def __call__(self, step: Step, positions: Tensor, hidden: Tensor) -> Tensor:
        block, layer, context = self._block, self._block.attn, get_forward_context()
        metadata, slots = context.attn_metadata[layer.layer_name], context.slot_mapping.get(layer.layer_name)
        cache, heads = Cache(layer.kv_cache, layer._k_scale, layer._v_scale), self._heads
        if slots is None or not cache.is_covered(heads.keys, heads.size, heads.fp8):
            result: Tensor = block(positions, hidden)
            return result

        rows, weights = hidden.shape[0], (block.q_norm.weight, block.k_norm.weight)
        decodes = self._decodes and metadata.max_query_len == 1 and rows <= MOST_ROWS and metadata.causal is True
        plan = self._plan(step, metadata, rows) if decodes else None
        query_scale = None if decodes or layer.query_quant is None else layer._q_scale
        angles = block.rotary_emb.cos_sin_cache
        queries = heads.prepare(self._qkv(hidden), positions, angles, weights, cache, slots, query_scale)
        if plan is not None:
            return self._out(self._attention.attend(plan, queries, cache, metadata.block_table))
        output = hidden.new_empty(queries.shape)
        layer.impl.forward(layer, queries, None, None, cache.pages, metadata, output=output)
        return self._out(output.view(rows, -1))

    def _plan(self, step: Step, metadata: Any, rows: int) -> Plan:
        starts, lengths = metadata.query_start_loc, metadata.seq_lens
        if (key := (self._attention, starts.data_ptr(), lengths.data_ptr())) not in step.plans:
            step.plans[key] = self._attention.plan(starts, lengths, rows)
        return step.plans[key]
