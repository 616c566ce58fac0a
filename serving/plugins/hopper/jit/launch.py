"""Loads kernels and launches them on torch's current stream, with programmatic dependent launch (PDL)."""

import ctypes
import struct
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver

from serving.plugins.hopper.jit.compiler import check_cuda, compile_cubin
from serving.plugins.hopper.jit.signature import Argument, kernel_signature


@dataclass(frozen=True)
class Kernel:
    """One specialization of cuda/*/NAME.cu. `preamble` defines its compile-time parameters."""

    name: str
    threads: int
    preamble: str = ""
    shared_bytes: int = 0

    def launch(self, grid: tuple[int, ...], cluster: int = 1, /, **arguments: Argument) -> None:
        """`arguments` must match the kernel's parameters by name and type.

        `cluster` is the cluster size of a kernel that does not declare one. The kernel may start before the previous
        one ends, and must call `wait_for_previous_kernel` itself.
        """
        _load(self, torch.cuda.current_device()).launch(grid, cluster, arguments)


class _LoadedKernel:
    def __init__(self, kernel: Kernel, device: int) -> None:
        torch.cuda.synchronize()  # makes torch's context current in this thread
        module = check_cuda(driver.cuModuleLoadData(compile_cubin(kernel.name, kernel.preamble)))
        self._function = check_cuda(driver.cuModuleGetFunction(module, kernel.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check_cuda(driver.cuFuncSetAttribute(self._function, limit, kernel.shared_bytes))
        self._device, self._signature = device, kernel_signature(kernel.name)
        self._config_by_cluster = cache(partial(_launch_config, kernel.threads, kernel.shared_bytes))
        self._config: Any = None
        self._configured_for: tuple[tuple[int, ...], int, int] | None = None
        # Each argument has an 8-byte slot. Packing rejects an int that does not fit 32 bits.
        slots = ["Q" if dtypes else "i4x" for _, dtypes, _ in self._signature.parameters]
        self._pack = struct.Struct("<" + "".join(slots)).pack_into
        self._values = (ctypes.c_uint64 * len(slots))()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(slots))(*range(first, first + 8 * len(slots), 8))
        self._pointers_address = ctypes.addressof(self._pointers)

    def launch(self, grid: tuple[int, ...], cluster: int, arguments: Mapping[str, Argument]) -> None:
        self._pack(self._values, 0, *self._signature.bind(arguments))
        # The call that Inductor uses. Creating a Stream object would cost as much as the launch.
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        # Consecutive layers launch a kernel with the same config, so it is rarely rewritten.
        if (grid, cluster, stream) != self._configured_for:
            self._config = self._config_by_cluster(cluster)
            self._config.gridDimX, self._config.gridDimY, self._config.gridDimZ = (*grid, 1)[:3]
            self._config.hStream = driver.CUstream(stream)
            self._configured_for = grid, cluster, stream
        result = driver.cuLaunchKernelEx(self._config, self._function, self._pointers_address, 0)
        if int(result[0]):
            check_cuda(result)


def _launch_config(threads: int, shared_bytes: int, cluster: int) -> Any:
    pdl, clusters = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    clusters.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clusters.value.clusterDim.x, clusters.value.clusterDim.y, clusters.value.clusterDim.z = cluster, 1, 1
    attributes = [pdl, clusters] if cluster > 1 else [pdl]
    config = driver.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)
    return config


@cache
def _load(kernel: Kernel, device: int) -> _LoadedKernel:
    return _LoadedKernel(kernel, device)


def compile_kernels(kernels: Iterable[Kernel]) -> None:
    """Compiles in parallel, since each kernel takes up to a few seconds."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: compile_cubin(kernel.name, kernel.preamble), set(kernels)))


def load_kernels(kernels: Collection[Kernel]) -> None:
    """Compiles and loads onto the current device, so that no batch waits for the compiler."""
    compile_kernels(kernels)
    for kernel in kernels:
        _load(kernel, torch.cuda.current_device())


@cache
def num_sms() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
