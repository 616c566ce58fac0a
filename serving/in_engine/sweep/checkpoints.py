"""Random expert weights as checkpoints store them, beside the float32 matrices that they stand for.

The codes and scales are drawn directly and the matrix is computed from them, so rounding the weights adds no error.
Scales differ by expert, row and block, which makes a misplaced one show.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from serving.in_engine.stand_ins.layers import modelopt, quant_config
from serving.in_engine.sweep.cases import Case

_FP8_MAX = 448
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BLOCK = 128

# A projection's tensors by the names that follow `w13_` or `w2_`, and its matrix.
Projection = tuple[dict[str, Any], Any]


@dataclass(frozen=True)
class Format:
    """`draw(case, rows, columns, size)` makes a projection whose entries are about `size`.

    Where the checkpoint holds an `input_scale`, that is the largest activation over `input_range`.
    """

    quantization: Callable[[Case], Any]
    draw: Callable[[Case, int, int, float], Projection]
    input_range: float | None = None


def _scales(rows: int, columns: int) -> Any:
    return torch.rand(rows, columns, dtype=torch.float32) + 0.5


def _spread(scales: Any, rows: int, columns: int) -> Any:
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _fp8_codes(rows: int, columns: int) -> Any:
    return (torch.randn(rows, columns) * 64).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)


def _bf16(_: Case, rows: int, columns: int, size: float) -> Projection:
    weight = (torch.randn(rows, columns) * size).bfloat16()
    return {"weight": weight}, weight.float()


def _fp8_tensor(_: Case, rows: int, columns: int, size: float) -> Projection:
    codes, scale = _fp8_codes(rows, columns), torch.tensor(size / 64, dtype=torch.float32)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def _fp8_channel(_: Case, rows: int, columns: int, size: float) -> Projection:
    codes, scales = _fp8_codes(rows, columns), _scales(rows, 1) * size / 64
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def _fp8_block(_: Case, rows: int, columns: int, size: float) -> Projection:
    codes = _fp8_codes(rows, columns)
    scales = _scales(math.ceil(rows / _BLOCK), math.ceil(columns / _BLOCK)) * size / 64
    matrix = codes.float() * _spread(scales, _BLOCK, _BLOCK)[:rows, :columns]
    return {"weight": codes, "weight_scale_inv": scales}, matrix


def _nvfp4(_: Case, rows: int, columns: int, size: float) -> Projection:
    codes = torch.randint(16, (rows, columns))
    magnitudes = torch.tensor(_FP4_VALUES, dtype=torch.float32)
    scales = (_scales(rows, columns // 16) * 128).to(torch.float8_e4m3fn)
    overall = torch.tensor(size / 128 / 3, dtype=torch.float32)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    matrix = torch.cat([magnitudes, -magnitudes])[codes] * _spread(scales, 1, 16) * overall
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}, matrix


def _int4_group(case: Case) -> int:
    return math.gcd(case.width, _BLOCK)


def _int4(case: Case, rows: int, columns: int, size: float) -> Projection:
    group = _int4_group(case)
    codes, scales = torch.randint(1, 16, (rows, columns)), (_scales(rows, columns // group) * size / 4).bfloat16()
    packed = (codes.view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    return {"weight_packed": packed, "weight_scale": scales}, (codes - 8) * _spread(scales, 1, group)


def compressed_tensors(format: str, weights: dict[str, Any], activations: dict[str, Any] | None = None) -> Any:
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return quant_config("compressed-tensors", {"format": format, "config_groups": {"all": scheme}, "ignore": []})


def _fp8(strategy: str) -> dict[str, Any]:
    return {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "dynamic": strategy == "token"}


def _int4_config(case: Case, activations: dict[str, Any] | None = None) -> Any:
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": _int4_group(case)}
    return compressed_tensors("pack-quantized", weights, activations)


_FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}

FORMATS = {
    "bf16": Format(lambda _: None, _bf16),
    "fp8-tensor": Format(
        lambda _: compressed_tensors("float-quantized", _fp8("tensor"), _fp8("tensor")), _fp8_tensor, _FP8_MAX
    ),
    "fp8-channel": Format(
        lambda _: compressed_tensors("float-quantized", _fp8("channel"), _fp8("token")), _fp8_channel
    ),
    "fp8-block": Format(lambda _: quant_config("fp8", _FP8_BLOCK), _fp8_block),
    "nvfp4": Format(lambda _: quant_config("modelopt_fp4", modelopt("NVFP4")), _nvfp4, _FP8_MAX * _FP4_VALUES[-1]),
    "int4": Format(_int4_config, _int4),
    "int4-fp8": Format(lambda case: _int4_config(case, _fp8("token")), _int4),
}
