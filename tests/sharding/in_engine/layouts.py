"""Undoes the memory layouts of vLLM's kernels. Each function takes one matrix."""

import torch
from flashinfer.utils import get_shuffle_matrix_a_row_indices
from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

from serving.in_engine.reference.formats import _fp4, _int4

_FP8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def decoded(stored):
    """Bytes hold two FP4 values, and 32-bit words eight INT4 values."""
    if stored.dtype == torch.float8_e4m3fn:  # by a table, which is several times faster than a cast
        return _FP8.index_select(0, stored.view(torch.uint8).flatten().int()).view(stored.shape)
    return {torch.uint8: _fp4, torch.int32: _int4}.get(stored.dtype, torch.Tensor.detach)(stored)


def scaled(stored, scales, block=None):
    """Each scale is for a `block` of rows and columns. Without one, the scales divide the matrix evenly."""
    values, scales = decoded(stored), decoded(scales).float()
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    for axis, size in enumerate(values.shape):
        side = block[axis] if block else size // scales.shape[axis]
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size) if 1 < side < size else scales
    return values * scales[: len(values), : values.shape[1]]


def unswizzled(scales):
    """CUTLASS keeps NVFP4 block scales in tiles of 128 rows by 4 columns."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, columns // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns)


def unshuffled(matrix, tile=128):
    """TRT-LLM shuffles the rows for its epilogue."""
    return matrix[get_shuffle_matrix_a_row_indices(matrix, tile).argsort()]


def from_block_major(blocks, rows):
    """TRT-LLM keeps BF16 and block FP8 matrices in strips of 128 bytes."""
    return blocks.reshape(-1, rows, 128 // blocks.element_size()).transpose(0, 1).flatten(1)


def marlin_scales(scales):
    """[group, row] in Marlin's order, to [row, group]."""
    order = torch.tensor(get_scale_perms()[len(scales) == 1])
    return scales.reshape(-1, len(order))[:, order.argsort()].reshape(scales.shape).T


def marlin_words(words, rows):
    return words.reshape(-1, rows).T.contiguous()


def marlin_nvfp4(words, scales, global_scale):
    """A block scale has five bits of exponent, and is 2^7 too large. For BF16, the global scale is 2^119 too large."""
    scales = (scales.view(torch.uint8).short() << 7).view(torch.float16)
    scales = marlin_scales(scales.reshape(-1, 4)[:, [0, 2, 1, 3]].reshape(scales.shape))
    return scaled(marlin_words(words, len(scales)).view(torch.uint8), scales.float() * 2.0**-7) * (
        global_scale * 2.0**-119
    )
