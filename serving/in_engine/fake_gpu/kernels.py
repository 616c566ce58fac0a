"""PyTorch replacements for the compiled kernels that prepare expert weights.

Kernels that only permute data become identity functions, so their results can be compared but not used in a GEMM.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
from vllm import _custom_ops


class MarlinTileError(RuntimeError):
    """A shape that Marlin's repack kernels reject."""


def install_weight_kernels() -> None:
    for name in ("gptq_marlin_repack", "gptq_marlin_moe_repack", "awq_marlin_moe_repack"):
        setattr(_custom_ops, name, _marlin_repack(getattr(_custom_ops, name)))
    _custom_ops.scaled_fp8_quant = _static_fp8_quant
    if importlib.util.find_spec("flashinfer"):
        import flashinfer

        flashinfer.nvfp4_block_scale_interleave = torch.flatten


def _marlin_repack(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def repack(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given["size_k"] % 16 or given["size_n"] % 64:
            raise MarlinTileError(f"Marlin has no tile for {given['size_k']} x {given['size_n']}")
        return given["b_q_weight"].clone()

    return repack


def _static_fp8_quant(values: Any, scale: Any) -> tuple[Any, Any]:
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale
