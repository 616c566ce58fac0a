"""Multiplies by a dense NVFP4 layer that is in Marlin's layout. It is the fastest way for up to a thousand tokens."""

import math
from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.layout import TILE
from serving.plugins.hopper.runtime import Variant, load_variants, multiprocessors
from serving.plugins.hopper.tiling import defines, mma_functions, shared_bytes_for

_MOST_TOKENS = 1023
_THREADS = 384
# A block's rows, and a stage's columns.
_SIDE = 128
_STAGE_WEIGHT_BYTES = _SIDE * _SIDE * 9 // 16
_ALIGNMENT_AND_BARRIERS = 1024 + 256
# A tile's width in tokens. A multiprocessor holds two blocks of a narrow one.
_NARROW, _WIDE = (16, 32), (64, 96, 128)
_SPLITS = (1, 2, 4, 8)


def _blocks_per_sm(width: int) -> int:
    return 2 if width in _NARROW else 1


@cache
def variant(width: int) -> Variant:
    stage_bytes, blocks = 2 * _SIDE * width + _STAGE_WEIGHT_BYTES, _blocks_per_sm(width)
    stages = min(8, (shared_bytes_for(blocks) - _ALIGNMENT_AND_BARRIERS) // stage_bytes)
    shared_bytes = stages * stage_bytes + _ALIGNMENT_AND_BARRIERS
    settings = defines(TOKENS=width, STAGES=stages, BLOCKS_PER_SM=blocks, SHARED_BYTES=shared_bytes)
    return Variant("dense_tiles", _THREADS, settings + mma_functions([width]), shared_bytes)


def load_kernels() -> None:
    load_variants([variant(width) for width in _NARROW + _WIDE])


def covers(x: Tensor, rows: int) -> bool:
    return bool(x.numel() and x.shape[-1] % _SIDE == 0 and rows % 2 == 0)


def suits(x: Tensor, rows: int) -> bool:
    return covers(x, rows) and bool(x.numel() <= _MOST_TOKENS * x.shape[-1])


@cache
def _plan(tokens: int, rows: int, stages: int) -> tuple[int, int]:
    """The width of a tile, and the blocks in a cluster."""

    def time(plan: tuple[int, int]) -> float:
        """In units of about 5 ns. The constants are fitted to an H200."""
        width, split = plan
        blocks = -(-rows // _SIDE) * -(-tokens // width) * split
        # Larger clusters leave some multiprocessors over.
        usable = multiprocessors() * (1 if split <= 2 else 10 / 11)
        crowding = 1.1 if width in _NARROW and blocks > usable else 1
        block = -(-stages // split) * (50 + width) * crowding + 300 + 4 * width * (split > 1)
        return math.ceil(blocks / (usable * _blocks_per_sm(width))) * block

    widths = [width for width in _NARROW if tokens <= width][:1] or _WIDE
    return min(((width, split) for width in widths for split in _SPLITS if split <= stages), key=time)


def multiply(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int) -> Tensor:
    """`x` is BF16, and the kernel `covers` it."""
    # The kernel reads eight values at a time.
    if not x.is_contiguous() or x.storage_offset() % 8:
        x = x.clone(memory_format=torch.contiguous_format)
    columns, output = x.shape[-1], x.new_empty(*x.shape[:-1], rows)
    tokens = x.numel() // columns
    width, split = _plan(tokens, rows, columns // _SIDE)
    variant(width).launch(
        (split, -(-rows // _SIDE), -(-tokens // width)),
        *(x, words, scales, global_scale, output, tokens, rows, scales.shape[1] // TILE, columns // _SIDE),
        cluster=split,
    )
    return output
