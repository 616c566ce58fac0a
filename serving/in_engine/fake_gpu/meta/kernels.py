"""Fakes the compiled kernels that rearrange weights. Only the shape of each result is computed."""

import math
from typing import Any

import torch

from serving.in_engine.fake_gpu.meta import NotSimulatedError, constant, flashinfer, humming
from serving.in_engine.fake_gpu.meta.contents import with_simulated_shape

_MARLIN_TILE = {"size_k": 16, "size_n": 64}


class KernelArgumentError(RuntimeError):
    """The real kernel would reject these arguments."""


def call(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator.namespace == "aten":
        return operator(*args, **kwargs)
    name, schema = operator._opname, operator._schema
    if name == "get_cuda_view_from_cpu_tensor":
        return args[0]
    if name in ("gptq_marlin_repack", "awq_marlin_repack"):
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
        for size, tile in _MARLIN_TILE.items():
            if given[size] % tile:
                raise KernelArgumentError(f"Marlin needs {size} to be a multiple of {tile}, but it is {given[size]}")
    if not schema.returns:
        return None
    try:
        return operator(*args, **kwargs)
    except NotImplementedError:
        raise NotSimulatedError(f"the kernel {name} is not simulated") from None


def install() -> None:
    import triton.runtime
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    from serving.in_engine import versions
    from serving.plugins.hopper.jit import launch

    launch.compile_kernels = launch._load = constant(None)
    for launcher in (triton.runtime.JITFunction, triton.runtime.Autotuner):
        launcher.run = constant(None)
    fp8_utils.transform_sf_into_required_layout = _deep_gemm_scales
    versions.assume_cuda_toolkit()
    humming.install()
    flashinfer.install()


def _deep_gemm_scales(sf: torch.Tensor, mn: int, disable_ue8m0_cast: bool = False, **_: Any) -> torch.Tensor:
    """On Blackwell, DeepGEMM expands scales to one per row and packs four into an int32. Hopper keeps them as is."""
    if disable_ue8m0_cast or torch.cuda.get_device_capability()[0] < 10 or sf.dtype is torch.int32:
        return sf
    return with_simulated_shape(sf.new_empty((*sf.shape[:-2], mn, math.ceil(sf.shape[-1] / 4)), dtype=torch.int32))
