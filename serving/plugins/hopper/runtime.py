"""Compiles CUDA source with NVRTC, which comes with torch, and launches it on torch's current stream."""

import contextlib
import ctypes
import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

_SOURCES = Path(__file__).with_name("cuda")
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
_MOST_ARGUMENTS = 24


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA call for Patchbay's Hopper kernels failed with {status!r}.")
    return values[0] if values else None


def cache_folder() -> Path:
    """Among vLLM's own compiled code, which deployments already keep."""
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get("VLLM_CACHE_ROOT", caches / "vllm")).expanduser() / "patchbay-kernels"


@cache
def compile_kernel(name: str, preamble: str = "") -> bytes:
    """The cubin of cuda/NAME.cu, from the disk if the same sources have been compiled before. Needs no GPU."""
    source = "\n".join(['#include "ptx.cuh"', preamble, "#line 1", (_SOURCES / f"{name}.cu").read_text()])
    headers = {path.name.encode(): path.read_bytes() for path in sorted(_SOURCES.glob("*.cuh"))}
    key = hashlib.sha256(repr((source, headers, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    kept = cache_folder() / f"{name}-{key[:32]}"
    # The driver trusts a cubin's own sizes, so a file that a crash has cut short must not reach it.
    with contextlib.suppress(OSError):
        digest, _, cubin = kept.read_bytes().partition(b"\n")
        if digest == _digest(cubin):
            return cubin
    cubin = _compile(name, source, headers)
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(_digest(cubin) + b"\n" + cubin)
    return cubin


def _digest(cubin: bytes) -> bytes:
    return hashlib.sha256(cubin).hexdigest().encode()


def _compile(name: str, source: str, headers: dict[bytes, bytes]) -> bytes:
    included = (len(headers), list(headers.values()), list(headers))
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), *included))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]):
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
        self._threads, self._shared_bytes, self._device = threads, shared_bytes, torch.cuda.current_device()
        # The driver copies each argument at its own size, which for an int is the low half.
        self._values = (ctypes.c_uint64 * _MOST_ARGUMENTS)()
        self._addresses = (ctypes.c_void_p * _MOST_ARGUMENTS)(
            *(ctypes.addressof(self._values) + 8 * number for number in range(_MOST_ARGUMENTS))
        )

    def launch(self, grid: tuple[int, ...], *arguments: torch.Tensor | int | None, cluster: int = 1) -> None:
        """`cluster` is for a kernel that does not fix its cluster's size itself."""
        config = _launch_config(self._threads, self._shared_bytes, cluster)
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1)[:3]
        # As torch's own compiler asks for it. A Stream object costs as much as the launch.
        config.hStream = driver.CUstream(torch._C._cuda_getCurrentRawStream(self._device))
        self._values[: len(arguments)] = [
            value or 0 if value is None or isinstance(value, int) else value.data_ptr() for value in arguments
        ]
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._addresses), 0))


@cache
def _launch_config(threads: int, shared_bytes: int, cluster: int) -> Any:
    overlap, together = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    together.value.clusterDim.x, together.value.clusterDim.y, together.value.clusterDim.z = cluster, 1, 1
    attributes = [overlap, together] if cluster > 1 else [overlap]
    config = driver.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)
    return config


@dataclass(frozen=True)
class Variant:
    """One way to compile a kernel."""

    name: str
    threads: int
    preamble: str = ""
    shared_bytes: int = 0

    def launch(self, grid: tuple[int, ...], *arguments: torch.Tensor | int | None, cluster: int = 1) -> None:
        _loaded(self, torch.cuda.current_device()).launch(grid, *arguments, cluster=cluster)


@cache
def _loaded(variant: Variant, device: int) -> Kernel:
    return Kernel(variant.name, variant.threads, variant.preamble, variant.shared_bytes)


def compile_variants(variants: Iterable[Variant]) -> None:
    """Side by side, since each takes up to a few seconds."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda variant: compile_kernel(variant.name, variant.preamble), set(variants)))


def load_variants(variants: Collection[Variant]) -> None:
    """Onto the current device, so that no batch waits for the compiler."""
    compile_variants(variants)
    for variant in variants:
        _loaded(variant, torch.cuda.current_device())


@cache
def multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
