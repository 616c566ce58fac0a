"""GQA blocks, from the QKV projection to the output projection, on vLLM's KV cache and metadata."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from serving.plugins.hopper.layers.linear import ColumnLinear, RowLinear
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.attention.decode import MAX_QUERIES, MAX_ROWS, DecodeAttention, SplitKvPlan
from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNorm, QkNormRope
from serving.plugins.hopper.ops.sizes import cdiv

# These share one KV cache layout, and accept a cache that is already written.
_BACKENDS = ("FlashAttentionImpl", "TritonAttentionImpl")
_IS_FP8 = {"auto": False, "bfloat16": False, "fp8": True, "fp8_e4m3": True}
# Each pack of a request's draft tokens reads its KV cache. With more, FlashAttention 3 is faster where it can run.
_MAX_PACKS, _MAX_FLASH_HEAD_SIZE = 2, 256

PlanCache = dict[Hashable, SplitKvPlan]
"""Lasts for one step, so that layers with the same shape and metadata share a plan."""


@dataclass(frozen=True)
class QkTransform:
    """What a family does between the QKV projection and attention, besides the block's own RoPE.

    The norms are vLLM's RMSNorm modules. With `shares_kv`, the block projects only queries.
    """

    query_norm: Any = None
    key_norm: Any = None
    norm: QkNorm = QkNorm.WEIGHTED
    norm_values: bool = False
    temperature: float = 0.0
    temperature_interval: int = 1
    shares_kv: bool = False

    @property
    def weights(self) -> tuple[Tensor | None, Tensor | None]:
        if self.norm is not QkNorm.WEIGHTED:
            return None, None
        return self.query_norm.weight, (self.query_norm if self.shares_kv else self.key_norm).weight


class GqaAttention:
    """Decode steps run on Patchbay's kernel where it is the faster, and all others on the layer's backend."""

    def __init__(self, block: Any, transform: QkTransform, config: Any) -> None:
        layer, self._block, self._transform = block.attn, block, transform
        _require_standard_attention(layer, transform.shares_kv)
        fp8, window = _IS_FP8[layer.kv_cache_dtype], layer.sliding_window or 0
        decode = DecodeAttention(layer.head_size, layer.num_heads, layer.num_kv_heads, layer.impl.scale, fp8, window)
        require(decode.is_supported, "this head size or GQA group size")
        self._decode_by_query_len = _decode_ops(decode, config)
        require_bf16(*(weight for weight in transform.weights if weight is not None))
        self._rope = QkNormRope(
            layer.head_size,
            layer.num_heads,
            0 if transform.shares_kv else layer.num_kv_heads,
            0.0 if transform.norm is QkNorm.NONE else transform.query_norm.variance_epsilon,
            fp8,
            transform.norm_values,
            (0, 0) if block.rotary_emb is None else _mrope_sections(block.rotary_emb, layer.head_size),
            transform.norm,
            block.rotary_emb is not None,
            transform.temperature,
            transform.temperature_interval,
        )
        self._qkv = ColumnLinear(block.q_proj if transform.shares_kv else block.qkv_proj)
        self._out = RowLinear(block.o_proj)
        self.kernels = [self._rope.kernel, *self._qkv.kernels, *self._out.kernels]
        self.kernels += [kernel for op in self._decode_by_query_len.values() for kernel in op.kernels]

    def __call__(self, positions: Tensor, hidden: Tensor, plans: PlanCache) -> Tensor:
        """Writes the KV cache and returns a partial sum. It and `hidden` are BF16 [tokens, hidden_size]."""
        layer, rotary, context = self._block.attn, self._block.rotary_emb, get_forward_context()
        metadata, rows = context.attn_metadata[layer.layer_name], hidden.shape[0]
        cache = KvCache(layer.kv_cache, layer._k_scale, layer._v_scale)
        slots = None if self._transform.shares_kv else context.slot_mapping.get(layer.layer_name)
        can_write = slots is not None or self._transform.shares_kv
        if not (can_write and cache.supports(layer.num_kv_heads, layer.head_size, self._rope.fp8)):
            return self._on_vllms_block(positions, hidden)

        decode = self._decode_op(metadata, rows)
        plan = _plan(plans, decode, metadata, rows) if decode else None
        query_scale = None if decode or layer.query_quant is None else layer._q_scale
        cos_sin = None if rotary is None else rotary.cos_sin_cache
        queries = self._rope.run(
            self._qkv(hidden), positions, cos_sin, self._transform.weights, cache, slots, query_scale
        )
        if decode and plan:
            return self._out(decode.run(plan, queries, cache, metadata.block_table))
        output = hidden.new_empty(queries.shape)
        layer.impl.forward(layer, queries, None, None, cache.pages, metadata, output=output)
        return self._out(output.view(rows, -1))

    def _decode_op(self, metadata: Any, rows: int) -> DecodeAttention | None:
        # Outside a graph, several tokens may be a prompt's, whose image tokens attend in both directions.
        is_decode = metadata.max_query_len == 1 or torch.cuda.is_current_stream_capturing()
        if not is_decode or rows > MAX_ROWS or metadata.causal is not True:
            return None
        return self._decode_by_query_len.get(metadata.max_query_len)

    def _on_vllms_block(self, positions: Tensor, hidden: Tensor) -> Tensor:
        """The block all-reduces its output, so each rank's partial sum is an equal share of that."""
        output: Tensor = self._block(positions, hidden)
        ranks: int = self._block.o_proj.tp_size
        return output / ranks


def _decode_ops(decode: DecodeAttention, config: Any) -> dict[int, DecodeAttention]:
    """By the most tokens that a request has in a step."""
    # A full CUDA graph that also serves prefill would run the decode kernel on every prompt token.
    if config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return {}
    packed = replace(decode, pack=MAX_QUERIES // (decode.num_heads // decode.num_kv_heads))
    lengths = range(2, config.num_speculative_tokens + 2)
    wide = decode.head_size > _MAX_FLASH_HEAD_SIZE
    return {1: decode} | {length: packed for length in lengths if wide or cdiv(length, packed.pack) <= _MAX_PACKS}


def _plan(plans: PlanCache, op: DecodeAttention, metadata: Any, rows: int) -> SplitKvPlan:
    query_start_loc, seq_lens = metadata.query_start_loc, metadata.seq_lens
    if (key := (op, query_start_loc.data_ptr(), seq_lens.data_ptr())) not in plans:
        plans[key] = op.plan(query_start_loc, seq_lens, rows)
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


def _require_standard_attention(layer: Any, shares_kv: bool) -> None:
    impls = layer.impl.get_impl_variants()
    require(all(type(impl).__name__ in _BACKENDS for impl in impls), f"the {layer.attn_backend.get_name()} backend")
    require(not any(impl.logits_soft_cap for impl in impls), "a soft cap on attention logits")
    require(layer.attn_type == "decoder", f"{layer.attn_type} attention")
    require((layer.kv_sharing_target_layer_name is not None) == shares_kv, "KV sharing")
    require(layer.kv_cache_dtype in _IS_FP8, f"a KV cache in {layer.kv_cache_dtype}")
    scales = (layer._q_scale, layer._k_scale, layer._v_scale)
    require(all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in scales), "per-head KV cache scales")
