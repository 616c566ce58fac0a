"""Split-KV decode attention. The splits are planned on the GPU once per step; each layer then takes two launches."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel, num_sms
from serving.plugins.hopper.ops.attention.combine import SplitKvCombine
from serving.plugins.hopper.ops.attention.kv_cache import KV_TILE, KvCache, require_dense_rows
from serving.plugins.hopper.ops.sizes import max_shared_bytes

MAX_ROWS = 1024
HEAD_SIZES = (128, 256, 512)
# A block's queries: its GQA group times its rows.
MAX_QUERIES = 8
# Enough to read a BF16 and an FP8 cache at full bandwidth.
_TARGET_WARPS_PER_SM = (6, 13)
_PLAN = Kernel("split_kv_plan", MAX_ROWS)


class SplitKvPlan(NamedTuple):
    """int32 [splits, 8] and int32 [rows, 2], as defined in cuda/attention/kv_split.cuh."""

    splits: Tensor
    row_splits: Tensor


@dataclass(frozen=True)
class DecodeAttention:
    """Causal GQA. A token attends to the last `window` tokens, itself included. 0 means no sliding window.

    Up to `pack` tokens of a request read its KV cache together, as in a step that verifies draft tokens.
    """

    head_size: int
    num_heads: int
    num_kv_heads: int
    scale: float
    fp8: bool = False
    window: int = 0
    pack: int = 1

    @property
    def is_supported(self) -> bool:
        return self.head_size in HEAD_SIZES and self.num_heads // self.num_kv_heads * self.pack <= MAX_QUERIES

    @cached_property
    def _attention(self) -> Kernel:
        # Converting FP8 takes a warp longer than loading it, so there more warps help more than more stages.
        stages = 2 if self.fp8 else 3
        shared_bytes = stages * KV_TILE * self.head_size * (2 if self.fp8 else 4)
        settings = defines(
            HEAD_SIZE=self.head_size,
            GROUP=self.num_heads // self.num_kv_heads,
            PACK=self.pack,
            WINDOW=self.window,
            FP8=int(self.fp8),
            SCALE=repr(self.scale),
            STAGES=stages,
            SHARED_BYTES=shared_bytes,
        )
        return Kernel("decode_attention", 32, settings, shared_bytes)

    @cached_property
    def _combine(self) -> SplitKvCombine:
        return SplitKvCombine(self.head_size)

    @property
    def kernels(self) -> list[Kernel]:
        return [_PLAN, self._attention, *self._combine.kernels]

    def plan(self, query_start_loc: Tensor, seq_lens: Tensor, rows: int) -> SplitKvPlan:
        """Plans a batch of `rows` query tokens. Rows past the last request are padding.

        query_start_loc: int32 [requests + 1], each request's first row
        seq_lens: int32 [requests], including the new tokens
        """
        require_dense_rows(query_start_loc, seq_lens)
        blocks = max(count for count in range(1, 33) if max_shared_bytes(count) >= self._attention.shared_bytes)
        target_splits = num_sms() * min(blocks, _TARGET_WARPS_PER_SM[self.fp8]) // self.num_kv_heads
        plan = SplitKvPlan(query_start_loc.new_empty(rows + target_splits, 8), query_start_loc.new_empty(rows, 2))
        _PLAN.launch(
            (1, 1),
            query_start_loc=query_start_loc,
            seq_lens=seq_lens,
            requests=query_start_loc.shape[0] - 1,
            rows=rows,
            window=self.window,
            pack=self.pack,
            target_splits=target_splits,
            splits=plan.splits,
            row_splits=plan.row_splits,
        )
        return plan

    def run(self, plan: SplitKvPlan, queries: Tensor, cache: KvCache, block_table: Tensor) -> Tensor:
        """Returns BF16 [rows, num_heads * head_size].

        queries: BF16 [rows, num_heads, head_size]
        block_table: int32 [requests, max_pages]

        The kernel reads the plan before its PDL wait. So call `plan`, then `QkNormRope.run`, and then this.
        """
        require_dense_rows(block_table)
        rows, splits = queries.shape[0], plan.splits.shape[0]
        output = queries.new_empty(rows, self.num_heads * self.head_size)
        partials = queries.new_empty(splits * self.pack, self.num_heads, self.head_size, dtype=torch.float32)
        lse = partials.new_empty(partials.shape[:2])
        self._attention.launch(
            (self.num_kv_heads, splits),
            splits=plan.splits,
            block_table=block_table,
            table_stride=block_table.stride(0),
            queries=queries,
            output=output,
            partials=partials,
            lse=lse,
            **cache.arguments(),
        )
        self._combine.run(partials, lse, output, plan.row_splits, self.pack)
        return output
