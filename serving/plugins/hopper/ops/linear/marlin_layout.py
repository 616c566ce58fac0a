"""Marlin's layout of a dense NVFP4 layer, and its dequantization to a BF16 or E4M3 matrix.

A layer that Marlin has prepared for BF16 activations has three tensors:

words: int32 [padded_columns / 16, 2 * padded_rows]
scales: one byte each, [padded_columns / 16, padded_rows]
global_scale: float32 scalar
"""

import torch
import triton
from torch import Tensor
from triton import language as tl

from serving.plugins.hopper.ops.sizes import cdiv

TILE_ROWS, TILE_COLUMNS = 64, 16
_BLOCK_COLUMNS = 128
# An E4M3 matrix holds an eighth of value times block scale. The weight is that times the global scale times this.
FP8_FACTOR = 2.0**-116


@triton.jit
def _marlin_dequant(
    words: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    matrix: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    padded_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    # Marlin's tile is 64 rows by one scale block of 16 columns. It has 64 scales and 128 words, in mma's operand order.
    # A row is 16 * strip + 8 * lower + group, and a column 16 * block + 8 * right + 2 * thread + odd.
    strip = tl.arange(0, 4)[:, None, None, None, None, None, None]
    lower = tl.arange(0, 2)[None, :, None, None, None, None, None]
    group = tl.arange(0, 8)[None, None, :, None, None, None, None]
    block = tl.arange(0, tile_columns // 16)[None, None, None, :, None, None, None]
    right = tl.arange(0, 2)[None, None, None, None, :, None, None]
    thread = tl.arange(0, 4)[None, None, None, None, None, :, None]
    odd = tl.arange(0, 2)[None, None, None, None, None, None, :]
    block += tl.program_id(0) * (tile_columns // 16)
    tile, exists = block * padded_rows + tl.program_id(1) * 64, block < columns // 16
    code = tl.load(words + 2 * tile + group * 16 + thread * 4 + strip, exists) >> 4 * (odd * 4 + lower * 2 + right)
    scale = tl.load(scales + tile + group * 8 + strip // 2 * 4 + lower * 2 + strip % 2, exists)

    # As float16, these bits read as the value times 2^-14 and the scale times 2^7. The global scale holds 2^119.
    value = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scale = (scale.to(tl.int32) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    factor = 16.0 if matrix.dtype.element_ty.is_fp8() else tl.load(global_scale) * 2.0**-112
    weight = tl.reshape(value * (scale * factor), (64, tile_columns))
    row = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    column = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)[None, :]
    tl.store(matrix + row.to(tl.int64) * columns + column, weight, (row < rows) & (column < columns))


def dequantize_marlin(words: Tensor, scales: Tensor, global_scale: Tensor, matrix: Tensor) -> Tensor:
    """Fills and returns `matrix`: BF16 or E4M3 [rows, columns], without Marlin's padding."""
    rows, columns = matrix.shape
    grid = (cdiv(columns, _BLOCK_COLUMNS), cdiv(rows, TILE_ROWS))
    scale_bytes, padded_rows = scales.view(torch.uint8), scales.shape[1]
    _marlin_dequant[grid](words, scale_bytes, global_scale, matrix, rows, columns, padded_rows, _BLOCK_COLUMNS)
    return matrix
