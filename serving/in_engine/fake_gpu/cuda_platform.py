"""vLLM's CUDA platform with tensors on the CPU and a configurable compute capability.

Only two things are faked: the device queries, and the compiled extensions, which need a driver.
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
# Layers look these ops up during construction. They have no implementation, so calling one is an error.
_STUB_OPS = (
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
_MIN_CAPABILITY = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}

_capability = H200
_library = torch.library.Library("_C", "FRAGMENT")


def install() -> None:
    """Call once, before anything imports vLLM. The GPU is an H200 until `set_capability` is called."""
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(f"vllm.{name}")
    for name in _STUB_OPS:
        _library.define(f"{name}(Tensor input) -> ()")
    for name, minimum in _MIN_CAPABILITY.items():
        setattr(torch.ops._C, name, minimum.__le__)
    _install_platform()
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.get_device_capability = lambda device=None: _capability
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"


def install_omni() -> None:
    """Imports vllm-omni so that it detects a GPU. Call it after `install`."""
    nvml = mock.Mock(**{"nvmlDeviceGetCount.return_value": 1})
    with mock.patch("vllm.utils.import_utils.import_pynvml", return_value=nvml):
        importlib.import_module("vllm_omni.platforms").current_omni_platform.is_cuda()


def set_capability(capability: Capability) -> None:
    """Changes the compute capability, and clears vLLM's cached results for the previous one."""
    global _capability
    _capability = capability
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for value in list(vars(module).values()):
            if type(value) is functools._lru_cache_wrapper:
                value.cache_clear()


class CudaToCpuMode(torch.overrides.TorchFunctionMode):
    """Redirects tensors to the CPU in code that names the CUDA device without asking the platform."""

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

    class FakeCudaPlatform(NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        device_count = constant(8)
        get_device_name = constant("fake GPU")
        get_device_total_memory = constant(128 << 30)
        num_compute_units = constant(132)
        is_pin_memory_available = is_integrated_gpu = is_arch_support_pdl = constant(False)

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:
            return DeviceCapability(*_capability)

    detected, vllm.platforms._current_platform = vllm.platforms._current_platform, FakeCudaPlatform()
    # `import vllm` has already bound the detected platform in some modules.
    for name, module in list(sys.modules.items()):
        if detected and name.startswith("vllm") and vars(module).get("current_platform") is detected:
            vars(module)["current_platform"] = vllm.platforms._current_platform
