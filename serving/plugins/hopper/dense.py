"""Multiplies a few tokens by a dense NVFP4 layer that is in Marlin's layout."""

from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.layout import BLOCK, TILE
from serving.plugins.hopper.runtime import Variant, load_variants
from serving.plugins.hopper.tiling import defines

_MOST_TOKENS = 8
# Tokens times weights. Each slab reads every token again, so beyond this Marlin is as fast.
_MOST_PRODUCTS = 2**28
_WARPS, _BATCH = 8, 4
# About two for each multiprocessor.
_ENOUGH_BLOCKS = 256
_SPLITS = (2, 4, 8)


def preamble(split: int) -> str:
    """What dense.cu expects to be defined."""
    return defines(SPLIT=split, WARPS=_WARPS, BATCH=_BATCH)


@cache
def _variant(split: int) -> Variant:
    return Variant("dense", 32 * _WARPS, preamble(split))


def _grid(scales: Tensor) -> tuple[int, int]:
    slabs = scales.shape[1] // TILE
    return next((split for split in _SPLITS if split * slabs >= _ENOUGH_BLOCKS), _SPLITS[-1]), slabs


def load_kernel(scales: Tensor) -> None:
    """Onto the current device, so that no batch waits for the compiler."""
    load_variants([_variant(_grid(scales)[0])])


def suits(x: Tensor, rows: int) -> bool:
    return bool(0 < x.numel() <= min(_MOST_TOKENS * x.shape[-1], _MOST_PRODUCTS // rows))


def multiply(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int) -> Tensor:
    """`x` is BF16, and `suits` the kernel."""
    # The kernel reads two values at a time.
    if not x.is_contiguous() or x.storage_offset() % 2:
        x = x.clone(memory_format=torch.contiguous_format)
    columns, grid, output = x.shape[-1], _grid(scales), x.new_empty(*x.shape[:-1], rows)
    arguments = (x, words, scales, global_scale, output, x.numel() // columns, rows, columns // BLOCK)
    _variant(grid[0]).launch(grid, *arguments)
    return output
