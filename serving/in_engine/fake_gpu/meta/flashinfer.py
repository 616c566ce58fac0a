"""Fakes FlashInfer's device queries and the compiled kernels that rearrange weights."""

import importlib.util
import math
import sys
from typing import Any, NoReturn

import torch

from serving.in_engine.fake_gpu.meta import NotSimulatedError, constant
from serving.in_engine.fake_gpu.meta.contents import with_simulated_shape


def install() -> None:
    if not importlib.util.find_spec("flashinfer"):
        return
    from flashinfer import block_scale_interleave, utils
    from flashinfer.fused_moe import interleave_moe_weights_for_sm90_mixed_gemm
    from flashinfer.jit.core import JitSpec

    JitSpec.build_and_load = _reject_compilation
    _replace(utils.get_compute_capability, constant(torch.cuda.get_device_capability()))
    _replace(block_scale_interleave, _interleaved_scales)
    _replace(interleave_moe_weights_for_sm90_mixed_gemm, lambda weight, *_: torch.empty_like(weight))


def _replace(original: object, fake: object) -> None:
    """Replaces every reference to `original`. FlashInfer's modules import it from each other under several names."""
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "flashinfer"]:
        vars(module).update({name: fake for name, value in vars(module).items() if value is original})


def _reject_compilation(kernel: Any, *_: object, **__: object) -> NoReturn:
    raise NotSimulatedError(f"FlashInfer's kernel {kernel.name} is not simulated")


def _interleaved_scales(scales: torch.Tensor) -> torch.Tensor:
    """FlashInfer pads block scales to tiles of 128 by 4, and flattens them."""
    *batch, rows, columns = scales.shape
    size = math.prod(batch) * math.ceil(rows / 128) * 128 * math.ceil(columns / 4) * 4
    return with_simulated_shape(scales.new_empty(size))
