"""Split-KV attention of a rank's MLA heads over the tokens that an indexer selected, on an FP8 KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel, num_sms
from serving.plugins.hopper.ops.attention.combine import SplitKvCombine
from serving.plugins.hopper.ops.attention.kv_cache import require_dense_rows

LATENT_SIZE, ROPE_SIZE, TOKEN_BYTES = 512, 64, 656
# A block reads the selected tokens once for this many heads.
BLOCK_HEADS = 8
# Beyond this, a latent's scale would overflow the kernel's float16 probabilities.
MAX_LATENT_VALUE = 448 * 32
_MAX_TOP_K, _STAGE_TOKENS, _STAGES, _THREADS = 2048, 32, 2, 128
_BLOCKS_PER_SM = 3
_COMBINE = SplitKvCombine(LATENT_SIZE)


class SelectedTokens(NamedTuple):
    """indices: int32 [rows, top_k], positions in the row's request. -1 selects none
    row_requests: int32 [rows]
    block_table: int32 [requests, max_pages]
    cache: uint8 [pages, page_tokens, 656], in vLLM's fp8_ds_mla format
    """

    indices: Tensor
    row_requests: Tensor
    block_table: Tensor
    cache: Tensor


@dataclass(frozen=True)
class SparseMla:
    num_heads: int
    top_k: int
    scale: float

    @property
    def is_supported(self) -> bool:
        return self.num_heads % BLOCK_HEADS == 0 and self.top_k % _STAGE_TOKENS == 0 and self.top_k <= _MAX_TOP_K

    @cached_property
    def _attention(self) -> Kernel:
        shared_bytes = _STAGES * _STAGE_TOKENS * TOKEN_BYTES + 8 * self.top_k
        settings = defines(
            SCALE=repr(self.scale), MAX_SPLIT_TOKENS=self.top_k, STAGES=_STAGES, SHARED_BYTES=shared_bytes
        )
        return Kernel("sparse_mla", _THREADS, settings, shared_bytes)

    @property
    def kernels(self) -> list[Kernel]:
        return [self._attention, *_COMBINE.kernels]

    def splits(self, rows: int) -> int:
        """The most for which all blocks run at once and each has whole stages to fill its pipeline."""
        stages, blocks = self.top_k // _STAGE_TOKENS, rows * self.num_heads // BLOCK_HEADS
        limit = min(num_sms() * _BLOCKS_PER_SM // blocks, stages // _STAGES)
        return next((count for count in range(limit, 0, -1) if stages % count == 0), 1)

    def run(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        selected: SelectedTokens,
        *,
        prefetch: bool = False,
    ) -> Tensor:
        """Returns BF16 [rows, num_heads, 512].

        latent_queries: BF16 [rows, num_heads, 512], contiguous
        rope_queries: BF16 [rows, num_heads, 64], before interleaved RoPE. It may be a slice of wider heads
        positions: int64 [rows]
        cos_sin: BF16 [max_position, 64], the cosines and then the sines
        prefetch: the previous kernel lets the next start only after its own PDL wait, and writes only queries
        """
        indices, row_requests, block_table, cache = selected
        require_dense_rows(positions, row_requests, block_table, rope_queries)
        dense = indices.is_contiguous() and latent_queries.is_contiguous() and cache.stride()[1:] == (TOKEN_BYTES, 1)
        if not dense or cache.stride(0) % 16 or rope_queries.stride(0) != self.num_heads * rope_queries.stride(1):
            raise ValueError("Sparse MLA cannot address queries, indices or a KV cache with these strides.")
        rows, output = len(latent_queries), latent_queries.new_empty(latent_queries.shape)
        splits = self.splits(rows)
        partials = output.new_empty(rows * splits * (splits > 1), self.num_heads, LATENT_SIZE, dtype=torch.float32)
        lse = partials.new_empty(partials.shape[:2])
        self._attention.launch(
            (splits, rows, self.num_heads // BLOCK_HEADS),
            latent_queries=latent_queries,
            rope_queries=rope_queries,
            rope_stride=rope_queries.stride(1) // 2,
            positions=positions,
            cos_sin=cos_sin,
            selected=indices,
            top_k=self.top_k,
            row_requests=row_requests,
            block_table=block_table,
            table_stride=block_table.stride(0),
            table_width=block_table.shape[1],
            cache=cache,
            page_stride=cache.stride(0) // 16,
            page_tokens=cache.shape[1],
            prefetches=int(prefetch),
            output=output,
            partials=partials,
            lse=lse,
        )
        if splits > 1:
            _COMBINE.run(partials, lse, output.view(rows, -1), None)
        return output
