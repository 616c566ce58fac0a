"""Causal attention for batches of single tokens: a plan for each step, and then two launches for each layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.runtime import Variant, multiprocessors
from serving.plugins.hopper.step.cache import TILE, Cache, require_indices
from serving.plugins.hopper.tiling import defines, shared_bytes_for

MOST_ROWS = 1024
HEAD_SIZES = (128, 256, 512)
_MOST_GROUP = 8
# On a multiprocessor, to read a cache in BF16 and in E4M3 at full speed.
_ENOUGH_WARPS = (6, 13)
_MERGE_WARPS = 16
# Warps that join the spans of one slice of a head.
_WORKERS = (16, 4, 1)
_ENOUGH_MERGE_WARPS = 4096
_PLAN = Variant("plan", MOST_ROWS)


class Plan(NamedTuple):
    spans: Tensor
    row_spans: Tensor


@dataclass(frozen=True)
class Attention:
    """A token sees the last `window` tokens, itself among them. 0 is all."""

    size: int
    queries: int
    keys: int
    scale: float
    fp8: bool = False
    window: int = 0

    @property
    def is_covered(self) -> bool:
        return self.size in HEAD_SIZES and self.queries // self.keys <= _MOST_GROUP

    @property
    def _stages(self) -> int:
        """Widening E4M3 takes a warp longer than its loads do, so there more warps serve better than more stages."""
        return 2 if self.fp8 else 3

    @cached_property
    def _attend(self) -> Variant:
        shared_bytes = self._stages * TILE * self.size * (2 if self.fp8 else 4)
        settings = defines(HEAD=self.size, GROUP=self.queries // self.keys, FP8=int(self.fp8), SCALE=repr(self.scale))
        return Variant("attend", 32, settings + defines(STAGES=self._stages, SHARED_BYTES=shared_bytes), shared_bytes)

    @cached_property
    def _merges(self) -> dict[int, Variant]:
        settings = defines(HEAD=self.size, WARPS=_MERGE_WARPS)
        return {count: Variant("merge", 32 * _MERGE_WARPS, settings + defines(WORKERS=count)) for count in _WORKERS}

    @property
    def variants(self) -> list[Variant]:
        return [_PLAN, self._attend, *self._merges.values()]

    def plan(self, starts: Tensor, lengths: Tensor, rows: int) -> Plan:
        """Request i has the rows from `starts[i]`, and with them `lengths[i]` tokens. Later rows are padding."""
        require_indices(torch.int32, starts, lengths)
        blocks = max(count for count in range(1, 33) if shared_bytes_for(count) >= self._attend.shared_bytes)
        wanted = multiprocessors() * min(blocks, _ENOUGH_WARPS[self.fp8]) // self.keys
        plan = Plan(starts.new_empty(rows + wanted, 4), starts.new_empty(rows, 2))
        _PLAN.launch((1, 1), starts, lengths, starts.shape[0] - 1, rows, self.window, wanted, *plan)
        return plan

    def attend(self, plan: Plan, queries: Tensor, cache: Cache, tables: Tensor) -> Tensor:
        """Call it straight after `Heads.prepare`, which the plan must precede. `tables` has each request's pages."""
        require_indices(torch.int32, tables)
        rows, spans, slices = queries.shape[0], plan.spans.shape[0], self.queries * self.size // 128
        output = queries.new_empty(rows, self.queries * self.size)
        parts = queries.new_empty(spans, self.queries, self.size, dtype=torch.float32)
        log_totals = parts.new_empty(spans, self.queries)
        arguments = (plan.spans, tables, tables.stride(0), queries, *cache.operands(), output, parts, log_totals)
        self._attend.launch((self.keys, spans), *arguments)
        workers = next((count for count in _WORKERS if rows * slices * count <= _ENOUGH_MERGE_WARPS), 1)
        grid = (-(-slices * workers // _MERGE_WARPS), rows)
        self._merges[workers].launch(grid, plan.row_spans, parts, log_totals, output, slices)
        return output
