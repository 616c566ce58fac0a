"""Random expert weights in each checkpoint format, with their dequantized float32 matrices.

The codes and scales are drawn directly and the matrix is computed from them, so rounding the weights adds no error.
Scales differ by expert, row and block, so that a misplaced one causes an error.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from serving.in_engine.fake_gpu.layers import modelopt, quant_config
from serving.messages.sweep import Case

_FP8_MAX = 448
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
BLOCK = 128

Quantization = dict[str, Any]
# A projection's tensors by the names that follow `w13_` or `w2_`, and its matrix.
Projection = tuple[dict[str, Any], Any]


@dataclass(frozen=True)
class Format:
    """`draw(case, rows, columns, size)` makes a projection whose entries are about `size`.

    Where the checkpoint holds an `input_scale`, it is the largest activation divided by `input_range`.
    """

    method: str | None
    settings: Callable[[Case], Quantization]
    draw: Callable[[Case, int, int, float], Projection]
    input_range: float | None = None

    def quantization(self, case: Case, method: str | None = None) -> Any:
        """Return vLLM's quantization config for the case. `method` overrides the method, as --quantization does."""
        return self.method and quant_config(method or self.method, copy.deepcopy(self.settings(case)))


def _scales(rows: int, columns: int) -> Any:
    return torch.rand(rows, columns, dtype=torch.float32) + 0.5


def _expand(scales: Any, rows: int, columns: int) -> Any:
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
    scales = _scales(math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)) * size / 64
    matrix = codes.float() * _expand(scales, BLOCK, BLOCK)[:rows, :columns]
    return {"weight": codes, "weight_scale_inv": scales}, matrix


def _fp4_codes(rows: int, columns: int) -> tuple[Any, Any]:
    """Return random FP4 codes packed two per byte, and their values, whose magnitude is about 3."""
    codes, magnitudes = torch.randint(16, (rows, columns)), torch.tensor(_FP4_VALUES, dtype=torch.float32)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), torch.cat([magnitudes, -magnitudes])[codes]


def _nvfp4(_: Case, rows: int, columns: int, size: float) -> Projection:
    packed, values = _fp4_codes(rows, columns)
    scales = (_scales(rows, columns // 16) * 128).to(torch.float8_e4m3fn)
    global_scale = torch.tensor(size / 128 / 3, dtype=torch.float32)
    matrix = values * _expand(scales, 1, 16) * global_scale
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale}, matrix


def _mxfp4(_: Case, rows: int, columns: int, size: float) -> Projection:
    packed, values = _fp4_codes(rows, columns)
    exponents = (_scales(rows, columns // 32) * size / 3).log2().round()
    scales = (exponents + 127).to(torch.uint8)
    return {"weight_packed": packed, "weight_scale": scales}, values * _expand(exponents.exp2(), 1, 32)


def _int4_group(case: Case) -> int:
    return math.gcd(case.width, BLOCK)


def _int4(case: Case, rows: int, columns: int, size: float) -> Projection:
    group = _int4_group(case)
    codes, scales = torch.randint(1, 16, (rows, columns)), (_scales(rows, columns // group) * size / 4).bfloat16()
    packed = (codes.view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    return {"weight_packed": packed, "weight_scale": scales}, (codes - 8) * _expand(scales, 1, group)


def _compressed(format: str, weights: Quantization, activations: Quantization | None = None) -> Quantization:
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": scheme}, "ignore": []}


def _fp8_scheme(strategy: str) -> Quantization:
    return {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "dynamic": strategy == "token"}


def _four_bit_scheme(kind: str, group: int) -> Quantization:
    return {"type": kind, "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": group}


def _int4_settings(case: Case, activations: Quantization | None = None) -> Quantization:
    return _compressed("pack-quantized", _four_bit_scheme("int", _int4_group(case)), activations)


_CT = "compressed-tensors"
_FP8_TENSOR = _compressed("float-quantized", _fp8_scheme("tensor"), _fp8_scheme("tensor"))
_FP8_CHANNEL = _compressed("float-quantized", _fp8_scheme("channel"), _fp8_scheme("token"))
_MXFP4 = _four_bit_scheme("float", 32)
FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}

FORMATS = {
    "bf16": Format(None, lambda _: {}, _bf16),
    "fp8-tensor": Format(_CT, lambda _: _FP8_TENSOR, _fp8_tensor, _FP8_MAX),
    "fp8-channel": Format(_CT, lambda _: _FP8_CHANNEL, _fp8_channel),
    "fp8-block": Format("fp8", lambda _: FP8_BLOCK, _fp8_block),
    "nvfp4": Format("modelopt_fp4", lambda _: modelopt("NVFP4"), _nvfp4, _FP8_MAX * _FP4_VALUES[-1]),
    "int4": Format(_CT, _int4_settings, _int4),
    "int4-fp8": Format(_CT, lambda case: _int4_settings(case, _fp8_scheme("token")), _int4),
    "mxfp4": Format(_CT, lambda _: _compressed("mxfp4-pack-quantized", _MXFP4), _mxfp4),
    "mxfp4-mxfp4": Format(
        _CT, lambda _: _compressed("mxfp4-pack-quantized", _MXFP4, _MXFP4 | {"dynamic": True}), _mxfp4
    ),
}
