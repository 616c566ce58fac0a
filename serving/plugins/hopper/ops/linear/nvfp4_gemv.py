"""Split-K GEMV for a few tokens and a dense NVFP4 layer in Marlin's layout."""

from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel, load_kernels
from serving.plugins.hopper.ops.linear.marlin_layout import TILE_COLUMNS, TILE_ROWS

_MAX_TOKENS = 8
# Tokens times weights. Each 64-row slab reads every token again, so beyond this Marlin is as fast.
_MAX_PRODUCTS = 2**28
_WARPS, _BATCH = 8, 4
# About two per SM.
_TARGET_BLOCKS = 256
_SPLITS = (2, 4, 8)


@cache
def kernel(split: int) -> Kernel:
    return Kernel("nvfp4_gemv", 32 * _WARPS, defines(SPLIT=split, WARPS=_WARPS, BATCH=_BATCH))


def _grid(scales: Tensor) -> tuple[int, int]:
    slabs = scales.shape[1] // TILE_ROWS
    return next((split for split in _SPLITS if split * slabs >= _TARGET_BLOCKS), _SPLITS[-1]), slabs


def load(scales: Tensor) -> None:
    """Loads the kernel that `run` launches for the layer with these scales."""
    load_kernels([kernel(_grid(scales)[0])])


def is_preferred(x: Tensor, rows: int) -> bool:
    """Whether the kernel supports this batch, and is faster on it than Marlin."""
    return bool(0 < x.numel() <= min(_MAX_TOKENS * x.shape[-1], _MAX_PRODUCTS // rows))


def run(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int) -> Tensor:
    """Returns BF16 [..., rows].

    x: BF16 [..., columns], up to eight tokens, with any strides
    words, scales, global_scale: see marlin_layout.py
    """
    # The kernel reads two values at a time.
    if not x.is_contiguous() or x.storage_offset() % 2:
        x = x.clone(memory_format=torch.contiguous_format)
    columns, grid, output = x.shape[-1], _grid(scales), x.new_empty(*x.shape[:-1], rows)
    kernel(grid[0]).launch(
        grid,
        input=x,
        words=words,
        scales=scales,
        global_scale=global_scale,
        output=output,
        tokens=x.numel() // columns,
        rows=rows,
        steps=columns // TILE_COLUMNS,
    )
    return output
