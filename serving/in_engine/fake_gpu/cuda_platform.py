"""vLLM's own CUDA platform with its tensors on the CPU, under a chosen compute capability.

Only two things are replaced: the answer to "which GPU is this?" and the compiled extensions, which need a driver.
"""

import functools
import importlib
import sys
import types
from typing import Any
from unittest import mock

import torch

Capability = tuple[int, int]

H200: Capability = (9, 0)
B200: Capability = (10, 0)
B300: Capability = (10, 3)
RTX5090: Capability = (12, 0)

_EXTENSIONS = (
    "_C",
    "_C_stable_libtorch",
    "_moe_C",
    "_moe_C_stable_libtorch",
    "_qutlass_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
# Layers look these up while they are built. They have no body, so a call is an error.
_LOOKED_UP_KERNELS = (
    "silu_and_mul",
    "silu_and_mul_with_clamp",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
    "rotary_embedding",
    "static_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "dynamic_per_token_scaled_fp8_quant",
)
_LOWEST_CAPABILITY = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}

_capability = H200
_library = torch.library.Library("_C", "FRAGMENT")


def install() -> None:
    """Call once, before anything imports vLLM. The GPU is an H200 until `become` is called."""
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(f"vllm.{name}")
    for name in _LOOKED_UP_KERNELS:
        _library.define(f"{name}(Tensor input) -> ()")
    for name, lowest in _LOWEST_CAPABILITY.items():
        setattr(torch.ops._C, name, lowest.__le__)
    _install_platform()
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.get_device_capability = lambda device=None: _capability
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"


def install_omni() -> None:
    """Import vllm-omni such that it finds a GPU. Call it after `install`."""
    nvml = mock.Mock(**{"nvmlDeviceGetCount.return_value": 1})
    with mock.patch("vllm.utils.import_utils.import_pynvml", return_value=nvml):
        importlib.import_module("vllm_omni.platforms").current_omni_platform.is_cuda()


def set_capability(capability: Capability) -> None:
    """Change the GPU, and make vLLM forget what it concluded about the last one."""
    global _capability
    _capability = capability
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for value in list(vars(module).values()):
            if type(value) is functools._lru_cache_wrapper:
                value.cache_clear()


class CudaToCpuMode(torch.overrides.TorchFunctionMode):
    """A context for code that names the CUDA device itself, without asking the platform."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def on_cpu(value: Any) -> Any:
            return torch.device("cpu") if isinstance(value, torch.device) and value.type == "cuda" else value

        return function(*map(on_cpu, args), **{name: on_cpu(value) for name, value in (kwargs or {}).items()})


def _install_platform() -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    def constant(value: object) -> Any:
        return classmethod(lambda *_, **__: value)

    class StandInPlatform(NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        device_count = constant(8)
        get_device_name = constant("stand-in GPU")
        get_device_total_memory = constant(128 << 30)
        num_compute_units = constant(132)
        is_pin_memory_available = is_integrated_gpu = is_arch_support_pdl = constant(False)

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:
            return DeviceCapability(*_capability)

    detected, vllm.platforms._current_platform = vllm.platforms._current_platform, StandInPlatform()
    # `import vllm` has already handed the detected platform to some modules.
    for name, module in list(sys.modules.items()):
        if detected and name.startswith("vllm") and vars(module).get("current_platform") is detected:
            vars(module)["current_platform"] = vllm.platforms._current_platform
