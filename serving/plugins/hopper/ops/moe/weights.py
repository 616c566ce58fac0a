"""Repacks NVFP4 expert weights, losslessly and at the same size, into the order in which the kernels read them.

A projection is cut into slabs of 64 rows, and a slab into chunks of 64 columns. A chunk is 2048 bytes of values, 16 for
each thread of a warpgroup, and 256 bytes of block scales.

A 32-bit word holds the eight values that a thread gives one wgmma. Their bits sit where a shift and a mask move them to
a BF16's sign and to bits 8 to 6, which reads as the value times 2^-126. A scale is stored as five bits of exponent and
three of mantissa, which the kernel reads as the scale times 2^118. The global scale makes up the remaining 2^8.

An expert's block scales are first raised by a power of two, until the largest is near E4M3's largest. The FP8 path
rounds value times scale to E4M3, and would lose the weights of a checkpoint that leaves that range unused.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.ops.activation import Activation

MAX_EXPERTS = 1024
# The rows of a slab, and the columns of a chunk.
WEIGHT_TILE = 64
_SCALE_BLOCK = 16

# For each of wgmma's four operand registers, the bit that takes a value's mantissa, two exponent bits and sign.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
_SIGN_BITS = 0x8888_8888_8888_8888 - (1 << 64)
_SCALE_BIAS = 21
_REMAINING_FACTOR = 2.0**8
_MIN_SCALE, _MAX_SCALE = 2.0**-9, 448
# Unpacked weights are many times larger, so repacking takes several passes.
_MAX_WEIGHTS_PER_PASS = 1 << 26


@dataclass(frozen=True)
class Projection:
    """`weights` is uint8 [experts, slabs, chunks, 2304], and `global_scales` float32 [experts]."""

    weights: Tensor
    global_scales: Tensor

    @property
    def slabs(self) -> int:
        return int(self.weights.shape[1])

    @property
    def chunks(self) -> int:
        return int(self.weights.shape[2])

    @property
    def columns(self) -> int:
        """The input size, with padding."""
        return int(self.weights.shape[2]) * WEIGHT_TILE


@dataclass(frozen=True)
class ExpertWeights:
    """One rank's experts. `expert_map` is int32 [global experts], and gives the local index or -1."""

    up: Projection
    down: Projection
    activation: Activation
    expert_map: Tensor | None = None

    def __post_init__(self) -> None:
        if self.local_count > MAX_EXPERTS:
            raise ValueError(f"The Hopper kernels take at most {MAX_EXPERTS} experts on a rank.")

    @property
    def local_count(self) -> int:
        return int(self.up.weights.shape[0])

    @property
    def global_count(self) -> int:
        return self.local_count if self.expert_map is None else len(self.expert_map)

    def id_arguments(self, ids: Tensor) -> dict[str, Tensor | int | None]:
        """The launch arguments with which a kernel maps top-k ids to local experts."""
        return {
            "ids": ids,
            "expert_map": self.expert_map,
            "id_stride": ids.itemsize // 4,
            "global_experts": self.global_count,
        }

    def check_batch(self, tokens: int, *tensors: Tensor) -> None:
        shape = (tokens, self.up.columns)
        for tensor in tensors:
            if tensor.shape != shape or tensor.dtype != torch.bfloat16 or not tensor.is_contiguous():
                raise ValueError(f"Expected contiguous BF16 of shape {shape}, not {tensor.dtype} {tensor.shape}.")


def pack_projection(values: Tensor, scales: Tensor, global_scales: Tensor, *, gated: bool = False) -> Projection:
    """Repacks a checkpoint's tensors. Rows and columns are padded with zeros to multiples of 64.

    values: uint8 [experts, rows, columns / 2]. If `gated`, all gate rows come before all up rows
    scales: E4M3 [experts, rows, columns / 16]
    global_scales: float [experts]
    """
    if scales.isnan().any():
        raise ValueError("Some NVFP4 block scales of these experts are NaN. The checkpoint is damaged.")
    tables = _bit_tables(values.device)
    step = max(1, _MAX_WEIGHTS_PER_PASS // (2 * values[0].numel()))
    parts = [_pack(*part, tables, gated) for part in zip(values.split(step), scales.split(step), strict=True)]
    weights, raised_by = (torch.cat(each) for each in zip(*parts, strict=True))
    return Projection(weights, global_scales.float().reshape(len(values)) * _REMAINING_FACTOR / raised_by)


def _bit_tables(device: torch.device) -> Tensor:
    """Two lookup tables, for registers 0 and 1 and for 2 and 3, from two bytes of values to their bits in a word."""
    places = [16 * pair + place for register in _BIT_PLACES for pair in range(2) for place in register]
    bits = torch.arange(1 << 16, device=device)[:, None] >> torch.arange(16, device=device) & 1
    return (bits << torch.tensor(places, device=device).view(2, 1, 16)).sum(-1).int()


def _pack(values: Tensor, scales: Tensor, tables: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    scales = scales.float()
    headroom = _MAX_SCALE / scales.abs().amax((1, 2)).clamp_min(_MIN_SCALE)
    raised_by = (1 << torch.frexp(headroom).exponent - 1).float()
    scales = scales * raised_by[:, None, None]
    # A block's 16 values are moved as one number.
    blocks = values.reshape(*scales.shape, _SCALE_BLOCK // 2).contiguous().view(torch.int64)[..., 0]
    # The stored scale has no sign and no zero, so both are folded into the values.
    blocks = (blocks ^ (scales < 0) * _SIGN_BITS) * (scales != 0)
    mantissa, exponent = torch.frexp(scales.abs())
    scale_bytes = ((exponent - 1 + _SCALE_BIAS) * 8 + (mantissa * 16).int() % 8).to(torch.uint8)

    blocks = _pad_and_interleave(blocks, WEIGHT_TILE // _SCALE_BLOCK, gated)
    scale_bytes = _pad_and_interleave(scale_bytes, WEIGHT_TILE // _SCALE_BLOCK, gated)
    slabs, chunks = blocks.shape[0] // WEIGHT_TILE, blocks.shape[1] * _SCALE_BLOCK // WEIGHT_TILE

    # Rows are (slab, warp, upper or lower eight, row), and bytes (chunk, step, left or right eight, thread).
    pairs = blocks.view(torch.uint8).view(slabs, 4, 2, 8, chunks, 4, 2, 4).permute(0, 4, 1, 3, 7, 5, 6, 2)
    fours = pairs.contiguous().view(-1).view(torch.int32)
    words = tables[0].index_select(0, fours & 0xFFFF) | tables[1].index_select(0, fours >> 16 & 0xFFFF)
    scale_bytes = scale_bytes.view(slabs, 4, 2, 8, chunks, 2, 2).permute(0, 4, 1, 3, 5, 2, 6)
    packed = torch.cat([words.view(torch.uint8).view(slabs, chunks, -1), scale_bytes.reshape(slabs, chunks, -1)], -1)
    return packed.unflatten(0, (len(values), -1)), raised_by


def _pad_and_interleave(matrices: Tensor, chunk_columns: int, gated: bool) -> Tensor:
    """Pads, stacks the experts, and interleaves gate and up rows in eights so that one thread gets both."""
    shards = matrices.unflatten(1, (2 if gated else 1, -1))
    shards = functional.pad(shards, (0, -shards.shape[3] % chunk_columns, 0, -shards.shape[2] % WEIGHT_TILE))
    return shards.unflatten(2, (-1, 8)).transpose(1, 2).reshape(-1, shards.shape[3])
