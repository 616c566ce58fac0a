"""Reads a dense NVFP4 layer out of Marlin's layout, as a BF16 or E4M3 matrix."""

import torch
import triton
from torch import Tensor
from triton import language as tl

_ROWS, _COLUMNS = 64, 64
# An E4M3 matrix holds an eighth of value times block scale. The weight is that times the global scale times this.
FP8_FACTOR = 2.0**-116


@triton.jit
def _unpack(
    words: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    matrix: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    padded_rows: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (row < rows) & (column < columns)
    # Marlin's tile is 64 rows by one scale block of 16 columns. It has 64 scales and 128 words, in mma's operand order.
    tile = column // 16 * padded_rows + row // 64 * 64
    word = tl.load(words + 2 * tile + row % 8 * 16 + column % 8 // 2 * 4 + row % 64 // 16, inside)
    code = word >> 4 * (column % 2 * 4 + row % 16 // 8 * 2 + column % 16 // 8)
    scale = tl.load(scales + tile + row % 8 * 8 + row % 64 // 32 * 4 + row % 16 // 8 * 2 + row % 32 // 16, inside)

    # As float16, these bits read as the value times 2^-14 and the scale times 2^7. The global scale holds 2^119.
    value = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scale = (scale.to(tl.int32) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    factor = 16.0 if matrix.dtype.element_ty.is_fp8() else tl.load(global_scale) * 2.0**-112
    weight = value * scale * factor
    tl.store(matrix + row.to(tl.int64) * columns + column, weight, inside)


def unpack_marlin(words: Tensor, scales: Tensor, global_scale: Tensor, matrix: Tensor) -> Tensor:
    """Fill `matrix`, which is [output, input] without Marlin's padding. The layer was prepared for BF16 activations."""
    rows, columns = matrix.shape
    grid = (triton.cdiv(columns, _COLUMNS), triton.cdiv(rows, _ROWS))
    _unpack[grid](
        words, scales.view(torch.uint8), global_scale, matrix, rows, columns, scales.shape[1], _ROWS, _COLUMNS
    )
    return matrix
