"""Compiles CUDA source with NVRTC, which comes with torch, and launches it on torch's current stream."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

_SOURCES = Path(__file__).with_name("cuda")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA call for Patchbay's Hopper kernels failed with {status!r}.")
    return values[0] if values else None


@cache
def compile_kernel(name: str, preamble: str = "") -> bytes:
    """The cubin of cuda/NAME.cu. Needs no GPU."""
    source = "\n".join([(_SOURCES / "ptx.cuh").read_text(), preamble, (_SOURCES / f"{name}.cu").read_text()])
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    options = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {name}.cu:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A kernel on the current device. It may start before the previous one ends, and must wait for it itself."""

    def __init__(self, name: str, threads: int, preamble: str = "", shared_bytes: int = 0) -> None:
        torch.cuda.synchronize()  # makes torch's context current in this thread
        module = _checked(driver.cuModuleLoadData(compile_kernel(name, preamble)))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = threads, 1, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [overlap], 1

    def launch(self, grid: tuple[int, int], *arguments: torch.Tensor | int | None) -> None:
        self._config.gridDimX, self._config.gridDimY = grid
        self._config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = tuple(value.data_ptr() if isinstance(value, torch.Tensor) else value or 0 for value in arguments)
        types = tuple(ctypes.c_int if isinstance(value, int) else ctypes.c_void_p for value in arguments)
        _checked(driver.cuLaunchKernelEx(self._config, self._function, (values, types), 0))
