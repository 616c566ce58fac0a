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
_SIGN_BITS = 0x8888_8888_8888_8888 - (1 << 64)
_SCALE_BIAS = 21
_REMAINING_FACTOR = 2.0**8
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-9, 448
# Unpacked weights are many times larger, so only this many are worked on at once.
_WEIGHTS_AT_ONCE = 1 << 26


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
    spread = _spread(values.device)
    step = max(1, _WEIGHTS_AT_ONCE // (2 * values[0].numel()))
    parts = [_pack(*part, spread, gated) for part in zip(values.split(step), scales.split(step), strict=True)]
    weights, raised_by = (torch.cat(each) for each in zip(*parts, strict=True))
    return Projection(weights, global_scales.float().reshape(len(values)) * _REMAINING_FACTOR / raised_by)


def _spread(device: torch.device) -> Tensor:
    """For registers 0 and 1, and for 2 and 3: what each value of their two bytes adds to a word."""
    places = [16 * pair + place for register in _BIT_PLACES for pair in range(2) for place in register]
    bits = torch.arange(1 << 16, device=device)[:, None] >> torch.arange(16, device=device) & 1
    return (bits << torch.tensor(places, device=device).view(2, 1, 16)).sum(-1).int()


def _pack(values: Tensor, scales: Tensor, spread: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    scales = scales.float()
    headroom = _LARGEST_SCALE / scales.abs().amax((1, 2)).clamp_min(_LEAST_SCALE)
    raised_by = (1 << torch.frexp(headroom).exponent - 1).float()
    scales = scales * raised_by[:, None, None]
    # A block's 16 values are moved as one number.
    blocks = values.reshape(*scales.shape, BLOCK // 2).contiguous().view(torch.int64)[..., 0]
    # The stored scale has no sign and no zero, so the values take both on.
    blocks = (blocks ^ (scales < 0) * _SIGN_BITS) * (scales != 0)
    mantissa, exponent = torch.frexp(scales.abs())
    scale_bytes = ((exponent - 1 + _SCALE_BIAS) * 8 + (mantissa * 16).int() % 8).to(torch.uint8)

    blocks = _arrange(blocks, TILE // BLOCK, gated)
    scale_bytes = _arrange(scale_bytes, TILE // BLOCK, gated)
    slabs, chunks = blocks.shape[0] // TILE, blocks.shape[1] * BLOCK // TILE

    # Rows are (slab, warp, upper or lower eight, row), and bytes (chunk, step, left or right eight, thread).
    pairs = blocks.view(torch.uint8).view(slabs, 4, 2, 8, chunks, 4, 2, 4).permute(0, 4, 1, 3, 7, 5, 6, 2)
    fours = pairs.contiguous().view(-1).view(torch.int32)
    words = spread[0].index_select(0, fours & 0xFFFF) | spread[1].index_select(0, fours >> 16 & 0xFFFF)
    scale_bytes = scale_bytes.view(slabs, 4, 2, 8, chunks, 2, 2).permute(0, 4, 1, 3, 5, 2, 6)
    packed = torch.cat([words.view(torch.uint8).view(slabs, chunks, -1), scale_bytes.reshape(slabs, chunks, -1)], -1)
    return packed.unflatten(0, (len(values), -1)), raised_by


def _arrange(matrices: Tensor, chunk_columns: int, gated: bool) -> Tensor:
    """Pad, and put each eight gates above their ups, so that one thread ends up with both. Stacks the experts' rows."""
    shards = matrices.unflatten(1, (2 if gated else 1, -1))
    shards = functional.pad(shards, (0, -shards.shape[3] % chunk_columns, 0, -shards.shape[2] % TILE))
    return shards.unflatten(2, (-1, 8)).transpose(1, 2).reshape(-1, shards.shape[3])
