"""Combines the partial results of split-KV attention."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv

_BLOCK_WARPS, _BATCH = 16, 8
# How many warps may combine the splits of one slice, which is 128 values of a head.
_WORKERS = (16, 4, 1)
_MAX_WARPS = 4096


@dataclass(frozen=True)
class SplitKvCombine:
    head_size: int

    @cached_property
    def _by_workers(self) -> dict[int, Kernel]:
        settings = defines(HEAD_SIZE=self.head_size, WARPS=_BLOCK_WARPS, BATCH=_BATCH)
        return {
            count: Kernel("split_kv_combine", 32 * _BLOCK_WARPS, settings + defines(WORKERS=count))
            for count in _WORKERS
        }

    @property
    def kernels(self) -> list[Kernel]:
        return list(self._by_workers.values())

    def run(self, partials: Tensor, lse: Tensor, output: Tensor, row_splits: Tensor | None, pack: int = 1) -> None:
        """Fills the rows of `output` that have several splits.

        partials: float32 [splits * pack, heads, head_size]
        lse: float32 [splits * pack, heads], the base-2 log-sum-exp
        output: BF16 [rows, heads * head_size]
        row_splits: int32 [rows, 2], as in cuda/attention/kv_split.cuh. With None, the rows share the splits evenly
        """
        rows, slices = output.shape[0], output.shape[1] // 128
        even_splits = len(partials) // rows if row_splits is None else 0
        # A worker loads a batch of splits at once, so more workers than batches only lengthen the sum.
        limit = min(_MAX_WARPS // (rows * slices), cdiv(even_splits, _BATCH) or _WORKERS[0])
        workers = next((count for count in _WORKERS if count <= limit), 1)
        self._by_workers[workers].launch(
            (cdiv(slices * workers, _BLOCK_WARPS), rows),
            row_splits=row_splits,
            even_splits=even_splits,
            pack=pack,
            partials=partials,
            lse=lse,
            output=output,
            row_slices=slices,
        )
