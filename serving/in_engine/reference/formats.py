"""Dequantizes a stored matrix to float32. The format is detected from the tensors' dtypes and names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from serving.in_engine.reference import CheckpointError

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Any other tensor stored with a weight, such as a zero point, would change its meaning.
_SUPPORTED_TENSORS = {
    *("weight", "bias", "weight_shape", "weight_g_idx", "k_scale", "v_scale", "e_score_correction_bias"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "input_scale", "input_global_scale"),
}

Parts = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Matrix:
    """A dequantized weight, and how a GPU with native support for its format would quantize its input."""

    values: torch.Tensor
    inputs: Literal["fp4", "fp8", "fp8-blocks"] | None = None
    input_scale: float | None = None
    global_scale: float | None = None
    """Set only for an NVFP4 weight."""


def dequantize(name: str, parts: Parts) -> Matrix:
    weight = parts["weight"]
    scale = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if scale is None and weight.is_floating_point() and weight.element_size() > 1:
        return Matrix(weight.float())
    if unsupported := sorted(parts.keys() - _SUPPORTED_TENSORS):
        raise CheckpointError(f"{name} comes with '{unsupported[0]}', which the reference cannot apply.")
    if scale is None:
        raise CheckpointError(f"{name} is stored as {weight.dtype}, and has no scale.")
    input_scale = _scale(parts, "input_scale", "input_global_scale")
    global_scale = _scale(parts, "weight_scale_2", "weight_global_scale")
    if weight.dtype == torch.uint8 and scale.dtype == torch.float8_e4m3fn and global_scale is not None:
        values = _scaled(name, _fp4(weight), _block_scales(name, weight, scale) * global_scale)
        return Matrix(values, None if input_scale is None else "fp4", input_scale, global_scale)
    if weight.dtype == torch.float8_e4m3fn and scale.is_floating_point():
        scale = scale.float().reshape(len(scale) if scale.ndim else 1, -1)
        return Matrix(_scaled(name, weight.float(), scale), "fp8-blocks" if scale.shape[1] > 1 else "fp8", input_scale)
    if weight.dtype == torch.int32 and scale.is_floating_point():
        if "weight_g_idx" in parts:
            scale = scale[:, parts["weight_g_idx"].long()]
        return Matrix(_scaled(name, _int4(weight), scale.float()))
    raise CheckpointError(f"{name} is {weight.dtype} with {scale.dtype} scales, which is not FP8, NVFP4 or INT4.")


def _scale(parts: Parts, multiplier: str, divisor: str) -> float | None:
    """Return a global scale as a multiplier. ModelOpt stores the multiplier, and compressed-tensors its inverse."""
    if multiplier in parts:
        return float(parts[multiplier])
    return 1 / float(parts[divisor]) if divisor in parts else None


def _block_scales(name: str, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return the block scales with NaN replaced by 0. As in the engine, only an all-zero block may have NaN."""
    scales = scales.float()
    is_nan = scales.isnan()
    if is_nan.any() and _fp4(packed.unflatten(-1, (scales.shape[-1], -1))[is_nan]).any():
        raise CheckpointError(
            f"{name} has NaN block scales, and the weights of those blocks cannot be recovered. "
            "Download the checkpoint again, or export it again with ModelOpt 0.45 or later."
        )
    return scales.masked_fill(is_nan, 0)


def _fp4(packed: torch.Tensor) -> torch.Tensor:
    """Unpack FP4: two values per byte, the low nibble first. The top bit of each is its sign."""
    values = [*FP4_MAGNITUDES, *(-magnitude for magnitude in FP4_MAGNITUDES)]
    pairs = torch.tensor([[low, high] for high in values for low in values], device=packed.device)
    return pairs.index_select(0, packed.flatten().int()).view(len(packed), -1)


def _int4(packed: torch.Tensor) -> torch.Tensor:
    """Unpack INT4: eight values per int32, the lowest bits first, each offset by 8."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    return ((packed[..., None] >> shifts & 15) - 8).flatten(1).float()


def _scaled(name: str, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Apply block scales in place. Block sides are powers of two, and the last block of an axis may be partial."""
    for axis, (size, count) in enumerate(zip(values.shape, scales.shape, strict=True)):
        side = 2 ** math.ceil(math.log2(max(size / count, 1)))
        if math.ceil(size / side) != count:
            raise CheckpointError(f"{name} has {count} scales for {size} values, which fit no block size.")
        if 1 < count < size:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
    return values.mul_(scales)
