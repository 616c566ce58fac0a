"""The attention block of GLM-5 and DeepSeek-V3.2 in decode steps: MLA over the tokens that an indexer selects."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import sparse_attn_indexer
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope, fused_q

from serving.plugins.hopper.layers.linear import ColumnLinear, Linear, RowLinear
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.attention import sparse_mla
from serving.plugins.hopper.ops.attention.sparse_mla import LATENT_SIZE, ROPE_SIZE, SelectedTokens, SparseMla
from serving.plugins.hopper.ops.linear.batched import MAX_GEMV_TOKENS, BatchedLinear

# FlashMLA pads a rank's heads to 64. With more than this many, it is the faster for all but the smallest batches.
_FEW_HEADS = 16
_MAX_ROWS_OF_FEW_HEADS, _MAX_QUERIES_OF_MANY = 1024, 512


class SparseMlaAttention:
    """vLLM's kernels write the KV caches and select the tokens. All else is Patchbay's.

    In vLLM's own block, a layer without an indexer reuses page numbers that an earlier layer computed, and this one
    computes none. So support depends only on what all layers share, never on one layer's format or weights.
    """

    def __init__(self, block: Any) -> None:
        self._block = block
        require(type(block.impl).__name__ == "FlashMLASparseImpl", f"the {block.attn_backend.get_name()} backend")
        require(block.kv_cache_dtype == "fp8_ds_mla", f"a KV cache in {block.kv_cache_dtype}")
        require(block.hisparse_cache is None, "a KV cache in host memory")
        require(not block.use_sp_shardq, "sequence parallelism")
        self._attention = SparseMla(block.num_local_heads, block.topk_indices_buffer.shape[1], block.impl.softmax_scale)
        self._absorb, self._expand = (BatchedLinear.for_weights(each) for each in self._head_weights())
        supported = self._attention.is_supported and self._absorb.is_supported and self._expand.is_supported
        require(supported and (block.kv_lora_rank, block.qk_rope_head_dim) == (LATENT_SIZE, ROPE_SIZE), "these heads")
        require_bf16(block.rotary_emb.cos_sin_cache, block.kv_a_layernorm.weight)
        if block.kv_a_layernorm.weight.abs().max() * LATENT_SIZE**0.5 > sparse_mla.MAX_LATENT_VALUE:
            raise ValueError(
                f"{block.layer_name} has norm weights too large for Patchbay's attention kernel. "
                "Set VLLM_DISABLED_KERNELS=HopperFusedLayers."
            )
        self._down, self._up = (
            Linear(block.fused_qkv_a_proj, any_format=True),
            ColumnLinear(block.q_b_proj, any_format=True),
        )
        self._out = RowLinear(block.o_proj, deferred=True, any_format=True)
        self._indexer = None if block.indexer is None else _Indexer(block)
        self.kernels = [self._absorb.kernel, self._expand.kernel, *self._attention.kernels]
        self.kernels += self._down.kernels + self._up.kernels + self._out.kernels
        self.kernels += self._indexer.kernels if self._indexer else []

    def _head_weights(self) -> tuple[Tensor, Tensor]:
        """From a query to the latent space, and from there to a value. Both are [heads, outputs, inputs]."""
        return self._block.W_UK_T.mT, self._block.W_UV.mT

    def supports_step(self, rows: int) -> bool:
        """The same for every layer of a model."""
        metadata, heads = get_forward_context().attn_metadata[self._block.layer_name], self._attention.num_heads
        is_decode = metadata.num_decode_tokens == metadata.num_actual_tokens == rows and metadata.shardq is None
        return is_decode and 0 < rows <= (
            _MAX_ROWS_OF_FEW_HEADS if heads <= _FEW_HEADS else _MAX_QUERIES_OF_MANY // heads
        )

    def __call__(self, positions: Tensor, hidden: Tensor) -> Tensor:
        """Writes the KV caches and returns a partial sum. It and `hidden` are BF16 [tokens, hidden_size]."""
        block, rows = self._block, len(hidden)
        # A draft model reuses its first step's selection.
        indexer = None if block.skip_topk else self._indexer
        index_keys, index_weights = indexer.project(hidden) if indexer else (None, None)
        compressed = self._write_caches(positions, self._down(hidden), index_keys)
        queries = self._up(compressed).view(rows, block.num_local_heads, -1)
        plain, rotary = queries.split([block.qk_nope_head_dim, ROPE_SIZE], -1)
        if indexer:
            indexer.select(positions, compressed, index_weights, plain, rotary)

        metadata = get_forward_context().attn_metadata[block.layer_name]
        selected = SelectedTokens(
            block.impl.topk_indices_buffer[:rows],
            metadata.req_id_per_token,
            metadata.block_table,
            block.kv_cache.view(torch.uint8),
        )
        absorb_weights, expand_weights = self._head_weights()
        latent, cos_sin = self._absorb.run(plain, absorb_weights), block.rotary_emb.cos_sin_cache
        attended = self._attention.run(latent, rotary, positions, cos_sin, selected, prefetch=rows <= MAX_GEMV_TOKENS)
        return self._out(self._expand.run(attended, expand_weights).view(rows, -1))

    def _write_caches(self, positions: Tensor, projected: Tensor, index_keys: Tensor | None) -> Tensor:
        """Returns the compressed queries, normalized."""
        block, slots = self._block, get_forward_context().slot_mapping
        queries, latent, rotary = projected.split([block.q_lora_rank, LATENT_SIZE, ROPE_SIZE], -1)
        index_norm, index_cache = (None, None, 0.0, None), {}
        if index_keys is not None:
            norm, cache = block.indexer.k_norm, block.indexer.k_cache
            index_norm = (norm.weight, norm.bias, norm.eps, block.indexer_rope_emb.cos_sin_cache)
            index_cache = {
                "indexer_slot_mapping": slots[cache.prefix],
                "indexer_k_cache": cache.kv_cache,
                "indexer_cache_shuffled": cache.uses_shuffled_layout,
            }
        normalized: Tensor = fused_norm_rope(
            positions,
            *(queries, block.q_a_layernorm.weight, block.q_a_layernorm.variance_epsilon),
            *(latent, block.kv_a_layernorm.weight, block.kv_a_layernorm.variance_epsilon),
            *(rotary, block.rotary_emb.cos_sin_cache),
            *(index_keys, *index_norm),
            block.topk_indices_buffer,
            slot_mapping=slots[block.layer_name],
            mla_kv_cache=block.kv_cache,
            mla_kv_cache_dtype=block.kv_cache_dtype,
            mla_k_scale=block._k_scale,
            has_indexer=index_keys is not None,
            index_rope_interleave=block._index_rope_interleave,
            **index_cache,
        )
        return normalized


class _Indexer:
    def __init__(self, block: Any) -> None:
        self._block = block
        self._keys = Linear(block.indexer.wk_weights_proj, any_format=True)
        self._queries = Linear(block.indexer.wq_b, any_format=True)
        self.kernels = self._keys.kernels + self._queries.kernels

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's key, and the weights of its heads."""
        both, size = self._keys(hidden), self._block.indexer.head_dim
        return both[:, :size], both[:, size:]

    def select(
        self, positions: Tensor, compressed: Tensor, head_weights: Tensor | None, plain: Tensor, rotary: Tensor
    ) -> None:
        """Fills the model's buffer of top-k indices. vLLM's kernel also takes the attention's own queries."""
        block, indexer = self._block, self._block.indexer
        queries, weights, _ = fused_q(
            positions,
            *(rotary, block.rotary_emb.cos_sin_cache),
            self._queries(compressed).view(-1, indexer.n_head, indexer.head_dim),
            block.indexer_rope_emb.cos_sin_cache,
            *(plain, block._q_scale),
            *(head_weights, indexer.softmax_scale, indexer.n_head**-0.5),
            index_rope_interleave=block._index_rope_interleave,
            quantize_mqa=False,
        )
        sparse_attn_indexer(
            hidden_states=compressed,
            k_cache_prefix=indexer.k_cache.prefix,
            kv_cache=indexer.k_cache.kv_cache,
            q_quant=queries,
            q_scale=None,
            k=None,
            weights=weights,
            quant_block_size=indexer.quant_block_size,
            scale_fmt=indexer.scale_fmt,
            topk_tokens=indexer.topk_tokens,
            head_dim=indexer.head_dim,
            max_model_len=indexer.max_model_len,
            total_seq_lens=indexer.max_total_seq_len,
            topk_indices_buffer=block.topk_indices_buffer,
            skip_k_cache_insert=True,
            use_pcp=False,
            pcp_shard_decode_requests=False,
            dense_mha_metadata_layer_name=block._dense_mha_metadata_layer_name,
            skip_topk_buffer_clear=True,
            topk_backend=indexer.indexer_op.topk_backend,
            logits_dtype=indexer.indexer_op.logits_dtype,
        )
