"""Run by an engine's interpreter: what can be checked of the Hopper kernels without a GPU."""

import itertools
import json

import torch

from serving.plugins.hopper.layout import pack_projection
from serving.plugins.hopper.runtime import compile_kernel
from serving.plugins.hopper.tiling import Activation, Tiling

ROWS, COLUMNS = 24, 80


def bf16(bits):
    return (bits & 0xFFFF).to(torch.int16).view(torch.bfloat16).double()


def as_the_kernel_reads(projection):
    """`unpack` of matmul.cu, and wgmma's placing of its operand, for the first expert."""
    packed = projection.weights[0]
    slabs, chunks, _ = packed.shape
    words = packed[..., :2048].contiguous().view(torch.int32).long().view(slabs, chunks, 128, 4)
    scale_words = packed[..., 2048:].contiguous().view(torch.int32).long().view(slabs, chunks, 32, 2)
    matrix = torch.zeros(slabs, 64, chunks, 64, dtype=torch.float64)
    for thread, step in itertools.product(range(128), range(4)):
        word, scales = words[:, :, thread, step], scale_words[:, :, thread // 4, step // 2]
        scales = (scales >> 4 if step % 2 else scales << 4) & 0x0FF00FF0 | 0x70007000
        registers = [word << shift & 0x81C081C0 for shift in (0, 3, 6)]
        registers.append(word << 1 & 0x80008000 | word >> 5 & 0x01000100 | word >> 4 & 0x00C000C0)
        for (number, register), half in itertools.product(enumerate(registers), range(2)):
            row = thread // 32 * 16 + thread % 32 // 4 + number % 2 * 8
            column = step * 16 + number // 2 * 8 + thread % 4 * 2 + half
            matrix[:, row, :, column] = bf16(register >> 16 * half) * bf16(scales >> 16 * (number % 2))
    return matrix.view(slabs * 64, chunks * 64) * projection.global_scales[0]


def wrong_weights():
    values = torch.randint(0, 256, (1, 2 * ROWS, COLUMNS // 2), dtype=torch.uint8)
    # Zero, subnormal and negative scales too; 127 and 255 are NaN.
    scales = (torch.arange(2 * ROWS * COLUMNS // 16) * 17 // 16).to(torch.uint8).view(1, 2 * ROWS, -1)
    scales = scales.masked_fill(scales & 127 == 127, 0).view(torch.float8_e4m3fn)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).long()
    weights = torch.cat([magnitudes, -magnitudes])[codes] * scales.float().repeat_interleave(16, -1)
    expected = torch.zeros(2, 64, 128, dtype=torch.float64)
    expected[:, :ROWS, :COLUMNS] = weights.view(2, ROWS, COLUMNS)

    read = as_the_kernel_reads(pack_projection(values, scales, torch.ones(1), gated=True))
    gates_and_ups = read.view(-1, 2, 8, 128).transpose(0, 1).reshape(expected.shape)
    return int((gates_and_ups != expected).sum())


if __name__ == "__main__":
    cubins = [compile_kernel("route"), compile_kernel("combine")]
    cubins += [compile_kernel("matmul", Tiling(16, 2, 1, 4, 2).preamble(activation)) for activation in Activation]
    print(json.dumps({"wrong weights": wrong_weights(), "formats": [cubin[1:4].decode() for cubin in cubins]}))
