"""A fake CUDA driver with any number of identical GPUs."""

import ctypes
import importlib.util
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from serving.in_engine.fake_gpu.meta import constant, simulated_values
from serving.messages.dry_load import GpuSpec

_CLOSE_ON_EXEC = 1
_DEVICE_COUNT = 64


def load_empty_libcuda() -> None:
    """Loads an empty libcuda, so that vLLM's extensions import and no real driver does. Call before importing torch."""
    # Through libc, since conda's Python is built without os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"libcuda", _CLOSE_ON_EXEC)
    os.write(descriptor, _empty_library(b"libcuda.so.1"))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", mode=ctypes.RTLD_GLOBAL)
    # With lazy binding, the extensions resolve driver symbols only on a call, which a dry load never makes.
    sys.setdlopenflags(os.RTLD_LAZY)


def _empty_library(name: bytes) -> bytes:
    """Returns a 64-bit ELF shared object with a soname and no symbols."""
    with Path(sys.executable).open("rb") as python:
        machine = python.read(20)[18:]
    load, dynamic, stack, read_write = 1, 2, 0x6474E551, 6
    tags_at = 64 + 3 * 56
    symbols_at = tags_at + 4 * 16
    strings_at = symbols_at + 24
    strings = b"\0" + name + b"\0"
    size = strings_at + len(strings)
    segments = [(load, 0, size, 4096), (dynamic, tags_at, symbols_at - tags_at, 8), (stack, 0, 0, 16)]
    soname, string_table, symbol_table = 14, 5, 6
    return b"".join(
        [
            struct.pack("<16sH2sIQQQI6H", b"\x7fELF\2\1\1", 3, machine, 1, 0, 64, 0, 0, 64, 56, len(segments), 0, 0, 0),
            *(struct.pack("<2I6Q", kind, read_write, at, at, at, n, n, align) for kind, at, n, align in segments),
            struct.pack("<8Q", soname, 1, string_table, strings_at, symbol_table, symbols_at, 0, 0),
            bytes(strings_at - symbols_at),
            strings,
        ]
    )


class NoOpCudaObject:
    """A no-op CUDA stream, event or device guard."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        simulated_values.record()
        return constant(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def install(gpu: GpuSpec) -> None:
    """Call before vLLM is imported."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    _fake_torch_cuda(gpu)
    _fake_nvml(gpu)
    _fake_triton_driver(gpu)


def _fake_triton_driver(gpu: GpuSpec) -> None:
    """vLLM disables its Triton kernels unless Triton finds a driver, and the real one needs a C compiler."""
    import torch
    import triton.runtime
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    major, minor = gpu.capability
    shared_memory = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    properties = {"max_shared_mem": shared_memory, "multiprocessor_count": gpu.multiprocessors, "warpSize": 32}
    CudaDriver.is_active = staticmethod(constant(True))
    active = SimpleNamespace(
        get_current_target=constant(GPUTarget("cuda", 10 * major + minor, 32)),
        get_current_device=constant(0),
        get_benchmarker=constant(None),
        utils=SimpleNamespace(get_device_properties=constant(properties)),
    )
    triton.runtime.driver.set_active(active)


def _fake_torch_cuda(gpu: GpuSpec) -> None:
    import torch
    import torch._dynamo  # it subclasses torch's stream and event, so it goes first

    from serving.in_engine.fake_gpu.meta.contents import allocator

    major, minor = gpu.capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        total_memory=gpu.cuda_memory,
        multi_processor_count=gpu.multiprocessors,
        is_integrated=False,
        warp_size=32,
        shared_memory_per_block_optin=(99 if major == 12 else 227) * 1024,
        max_threads_per_multi_processor=1536 if major == 12 else 2048,
    )
    fakes = {
        **dict.fromkeys(("current_device", "current_device_index"), constant(0)),
        **dict.fromkeys(("device_count", "_device_count_nvml"), constant(_DEVICE_COUNT)),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), allocator.in_use),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), constant((gpu.free_memory, gpu.cuda_memory))),
        **dict.fromkeys(("Stream", "Event", "device", "stream", "current_stream"), NoOpCudaObject),
        **dict.fromkeys(("set_device", "set_device_index", "set_stream", "synchronize"), constant(None)),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats"), constant(None)),
        "memory_stats": simulated_values.returning({}),
        # If this returned True, torch itself would call the driver.
        "is_available": simulated_values.returning(False),
        "is_current_stream_capturing": constant(False),
        "get_device_name": constant(gpu.name),
        "get_device_properties": constant(properties),
    }
    for module in (torch.cuda, torch.accelerator):
        vars(module).update({name: fake for name, fake in fakes.items() if hasattr(module, name)})
    torch.cuda.get_device_capability = constant((major, minor))
    torch.Event = torch.Stream = NoOpCudaObject
    # No forward pass is run, and setting the compiler up takes seconds.
    torch.compile = lambda function=None, **_: function or (lambda decorated: decorated)


def _import_before_vllm(name: str, file: str) -> Any:
    package = importlib.util.find_spec("vllm")
    assert package is not None and package.origin is not None
    spec = importlib.util.spec_from_file_location(name, Path(package.origin).parent / file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _fake_nvml(gpu: GpuSpec) -> None:
    # `import vllm` already queries NVML, through vLLM's bundled copy of pynvml.
    bundled = _import_before_vllm("vllm.third_party", "third_party/__init__.py")
    nvml = bundled.pynvml = _import_before_vllm("vllm.third_party.pynvml", "third_party/pynvml.py")
    has_nvlink = gpu.capability[0] != 12
    fakes = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": _DEVICE_COUNT,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetName": gpu.name,
        "nvmlDeviceGetUUID": "GPU-0",
        "nvmlDeviceGetCudaComputeCapability": tuple(gpu.capability),
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=gpu.memory, free=gpu.memory, used=0),
        "nvmlDeviceGetP2PStatus": nvml.NVML_P2P_STATUS_OK if has_nvlink else nvml.NVML_P2P_STATUS_NOT_SUPPORTED,
    }
    vars(nvml).update({name: constant(value) for name, value in fakes.items()})
