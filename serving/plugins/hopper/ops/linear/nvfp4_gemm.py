"""Split-K wgmma GEMM for a dense NVFP4 layer in Marlin's layout. It is the fastest path up to about 1,000 tokens."""

import math
from functools import cache

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines, wgmma_functions
from serving.plugins.hopper.jit.launch import Kernel, load_kernels, num_sms
from serving.plugins.hopper.ops.linear.marlin_layout import TILE_ROWS
from serving.plugins.hopper.ops.sizes import cdiv, max_shared_bytes

_MAX_TOKENS = 1023
_THREADS = 384
_BLOCK_ROWS = _STAGE_COLUMNS = 128
_STAGE_WEIGHT_BYTES = _BLOCK_ROWS * _STAGE_COLUMNS * 9 // 16
_ALIGNMENT_AND_BARRIERS = 1024 + 256
# Tile widths in tokens. An SM holds two blocks of a narrow tile.
_NARROW, _WIDE = (16, 32), (64, 96, 128)
_SPLITS = (1, 2, 4, 8)


def _blocks_per_sm(width: int) -> int:
    return 2 if width in _NARROW else 1


@cache
def kernel(width: int) -> Kernel:
    stage_bytes, blocks = 2 * _STAGE_COLUMNS * width + _STAGE_WEIGHT_BYTES, _blocks_per_sm(width)
    stages = min(8, (max_shared_bytes(blocks) - _ALIGNMENT_AND_BARRIERS) // stage_bytes)
    shared_bytes = stages * stage_bytes + _ALIGNMENT_AND_BARRIERS
    settings = defines(TOKENS=width, STAGES=stages, BLOCKS_PER_SM=blocks, SHARED_BYTES=shared_bytes)
    return Kernel("nvfp4_gemm", _THREADS, settings + wgmma_functions([width]), shared_bytes)


def load() -> None:
    """Loads every kernel that `run` may launch."""
    load_kernels([kernel(width) for width in _NARROW + _WIDE])


def supports(x: Tensor, rows: int) -> bool:
    return bool(x.numel() and x.shape[-1] % _STAGE_COLUMNS == 0 and rows % 2 == 0)


def is_preferred(x: Tensor, rows: int) -> bool:
    """Whether the kernel supports this batch, and is faster on it than dequantizing for cuBLAS."""
    return supports(x, rows) and bool(x.numel() <= _MAX_TOKENS * x.shape[-1])


@cache
def _width_and_split(tokens: int, rows: int, stages: int) -> tuple[int, int]:
    """Chooses the tile width and the split-K factor, which is the cluster size."""

    def estimated_time(choice: tuple[int, int]) -> float:
        """In units of about 5 ns. The constants are fitted to an H200."""
        width, split = choice
        blocks = cdiv(rows, _BLOCK_ROWS) * cdiv(tokens, width) * split
        # Larger clusters leave some SMs unused.
        usable = num_sms() * (1 if split <= 2 else 10 / 11)
        contention = 1.1 if width in _NARROW and blocks > usable else 1
        block = cdiv(stages, split) * (50 + width) * contention + 300 + 4 * width * (split > 1)
        return math.ceil(blocks / (usable * _blocks_per_sm(width))) * block

    widths = [width for width in _NARROW if tokens <= width][:1] or _WIDE
    return min(((width, split) for width in widths for split in _SPLITS if split <= stages), key=estimated_time)


def run(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int) -> Tensor:
    """Returns BF16 [..., rows].

    x: BF16 [..., columns] that the kernel `supports`, with any strides
    words, scales, global_scale: see marlin_layout.py
    """
    # The kernel reads eight values at a time.
    if not x.is_contiguous() or x.storage_offset() % 8:
        x = x.clone(memory_format=torch.contiguous_format)
    columns, output = x.shape[-1], x.new_empty(*x.shape[:-1], rows)
    tokens, stages = x.numel() // columns, columns // _STAGE_COLUMNS
    width, split = _width_and_split(tokens, rows, stages)
    kernel(width).launch(
        (split, cdiv(rows, _BLOCK_ROWS), cdiv(tokens, width)),
        split,
        input=x,
        words=words,
        scales=scales,
        global_scale=global_scale,
        output=output,
        tokens=tokens,
        rows=rows,
        slabs=scales.shape[1] // TILE_ROWS,
        stages=stages,
    )
    return output
