"""FlashInfer's own view of the card, and the compiled kernels with which it rearranges weights."""

import importlib.util
import math
import sys
from typing import Any, NoReturn

import torch

from serving.in_engine.fake_gpu.meta import StandInGapError, constant
from serving.in_engine.fake_gpu.meta.contents import with_made_up_shape


def install() -> None:
    if not importlib.util.find_spec("flashinfer"):
        return
    from flashinfer import block_scale_interleave, utils
    from flashinfer.fused_moe import interleave_moe_weights_for_sm90_mixed_gemm
    from flashinfer.jit.core import JitSpec

    JitSpec.build_and_load = _refuse_to_compile
    _replace(utils.get_compute_capability, constant(torch.cuda.get_device_capability()))
    _replace(block_scale_interleave, _interleaved_scales)
    _replace(interleave_moe_weights_for_sm90_mixed_gemm, lambda weight, *_: torch.empty_like(weight))


def _replace(original: object, stand_in: object) -> None:
    """FlashInfer's modules have imported it from each other, and under more than one name."""
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "flashinfer"]:
        vars(module).update({name: stand_in for name, value in vars(module).items() if value is original})


def _refuse_to_compile(kernel: Any, *_: object, **__: object) -> NoReturn:
    raise StandInGapError(f"FlashInfer's kernel {kernel.name} has no stand-in")


def _interleaved_scales(scales: torch.Tensor) -> torch.Tensor:
    """FlashInfer pads block scales to tiles of 128 by 4, and flattens them."""
    *batch, rows, columns = scales.shape
    size = math.prod(batch) * math.ceil(rows / 128) * 128 * math.ceil(columns / 4) * 4
    return with_made_up_shape(scales.new_empty(size))
