"""Rearranges NVFP4 expert weights, without loss and at the same size, into the order in which the kernel reads them.

A projection is cut into slabs of 64 rows, and a slab into chunks of 64 columns. A chunk is 2048 bytes of values, 16 for
each thread of a warpgroup, and 256 bytes of block scales.

A 32-bit word holds the eight values that a thread gives one wgmma. Their bits sit where a shift and a mask move them to
a BF16's sign and to bits 8 to 6, which reads as the value times 2^-126. A scale is stored as five bits of exponent and
three of mantissa, which the kernel reads as the scale times 2^118. The global scale makes up the remaining 2^8.

An expert's block scales are first raised by a power of two, until the largest is near E4M3's largest. The 8-bit path
rounds value times scale to E4M3, and would lose the weights of a checkpoint that leaves that range unused.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

TILE = 64
BLOCK = 16

# For each of wgmma's four operand registers, the bit that takes a value's mantissa, two exponent bits and sign.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
_SCALE_BIAS = 21
_REMAINING_FACTOR = 2.0**8
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-9, 448
# Unpacked weights are many times larger, so only this many are worked on at once.
_WEIGHTS_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Projection:
    """`weights` is uint8 [expert, slab, chunk, byte], and `global_scales` float32 [expert]."""

    weights: Tensor
    global_scales: Tensor

    def operands(self, target: Tensor) -> tuple[Tensor | int, ...]:
        """What follows the input among a kernel's arguments."""
        return self.weights, self.global_scales, target, *self.weights.shape[1:3]


def pack_projection(values: Tensor, scales: Tensor, global_scales: Tensor, *, gated: bool = False) -> Projection:
    """Takes a checkpoint's uint8 [expert, row, column / 2] and E4M3 [expert, row, column / 16].

    Gated rows are all gates and then all ups. Rows and columns are padded with zeros to multiples of 64.
    """
    if scales.isnan().any():
        raise ValueError("Some NVFP4 block scales of these experts are NaN. The checkpoint is damaged.")
    places = torch.tensor(_BIT_PLACES, dtype=torch.int32, device=values.device)
    bits = torch.arange(16, dtype=torch.int32, device=values.device)[:, None] >> torch.arange(4, device=values.device)
    spread = ((bits & 1)[None] << places[:, None]).sum(-1).int()
    step = max(1, _WEIGHTS_AT_ONCE // (2 * values[0].numel()))
    parts = [_pack(*part, spread, gated) for part in zip(values.split(step), scales.split(step), strict=True)]
    weights, raised_by = (torch.cat(each) for each in zip(*parts, strict=True))
    return Projection(weights, global_scales.float().reshape(len(values)) * _REMAINING_FACTOR / raised_by)


def _pack(values: Tensor, scales: Tensor, spread: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    scales = scales.float()
    headroom = _LARGEST_SCALE / scales.abs().amax((1, 2)).clamp_min(_LEAST_SCALE)
    raised_by = (1 << torch.frexp(headroom).exponent - 1).float()
    scales = scales * raised_by[:, None, None]
    codes = torch.stack([values & 15, values >> 4], -1).view(*scales.shape, BLOCK)
    # The stored scale has no sign and no zero, so the values take both on.
    codes = (codes ^ (scales < 0)[..., None].to(torch.uint8) * 8) * (scales != 0)[..., None]
    mantissa, exponent = torch.frexp(scales.abs())
    scale_bytes = ((exponent - 1 + _SCALE_BIAS) * 8 + (mantissa * 16).int() % 8).to(torch.uint8)

    codes = _arrange(codes.flatten(2), TILE, gated)
    scale_bytes = _arrange(scale_bytes, TILE // BLOCK, gated)
    slabs, chunks = codes.shape[0] // TILE, codes.shape[1] // TILE

    # Rows are (slab, warp, upper or lower eight, row), and columns (chunk, step, left or right eight, thread, pair).
    codes = codes.view(slabs, 4, 2, 8, chunks, 4, 2, 4, 2).permute(0, 4, 1, 3, 7, 5, 8, 6, 2).flatten(-2)
    halves = sum(spread[register][codes[..., register].int()] for register in range(4))
    words = torch.as_tensor(halves).to(torch.int16).contiguous().view(torch.uint8)
    scale_bytes = scale_bytes.view(slabs, 4, 2, 8, chunks, 2, 2).permute(0, 4, 1, 3, 5, 2, 6)
    packed = torch.cat([words.reshape(slabs, chunks, -1), scale_bytes.reshape(slabs, chunks, -1)], -1)
    return packed.unflatten(0, (len(values), -1)), raised_by


def _arrange(matrices: Tensor, chunk_columns: int, gated: bool) -> Tensor:
    """Pad, and put each eight gates above their ups, so that one thread ends up with both. Stacks the experts' rows."""
    shards = matrices.unflatten(1, (2 if gated else 1, -1))
    shards = functional.pad(shards, (0, -shards.shape[3] % chunk_columns, 0, -shards.shape[2] % TILE))
    return shards.unflatten(2, (-1, 8)).transpose(1, 2).reshape(-1, shards.shape[3])
