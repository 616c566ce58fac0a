"""Compiles a kernel with NVRTC, which ships with torch, and caches its cubin on disk. Needs no GPU."""

import contextlib
import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

SOURCES = Path(__file__).parents[1] / "cuda"
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
_PRELUDE = '#include "common/ptx.cuh"\n#include "common/params.cuh"'


def check_cuda(result: tuple[Any, ...]) -> Any:
    """Returns the value of a cuda.bindings call, or raises if its status is an error."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA call for Patchbay's Hopper kernels failed with {status!r}.")
    return values[0] if values else None


def cache_folder() -> Path:
    """Lies inside vLLM's cache folder, which deployments already persist."""
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get("VLLM_CACHE_ROOT", caches / "vllm")).expanduser() / "patchbay-kernels"


def kernel_source(name: str) -> str:
    (path,) = SOURCES.glob(f"*/{name}.cu")
    return path.read_text()


@cache
def compile_cubin(name: str, preamble: str = "") -> bytes:
    """Returns the cubin of cuda/*/NAME.cu, from the disk cache if the same sources were compiled before."""
    source = "\n".join([_PRELUDE, preamble, "#line 1", kernel_source(name)])
    headers = {bytes(path.relative_to(SOURCES)): path.read_bytes() for path in sorted(SOURCES.glob("*/*.cuh"))}
    key = hashlib.sha256(repr((source, headers, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    cached = cache_folder() / f"{name}-{key[:32]}"
    # The driver trusts a cubin's own size fields, so a file truncated by a crash must not reach it.
    with contextlib.suppress(OSError):
        digest, _, cubin = cached.read_bytes().partition(b"\n")
        if digest == _digest(cubin):
            return cubin
    cubin = _run_nvrtc(name, source, headers)
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_bytes(_digest(cubin) + b"\n" + cubin)
    return cubin


def _digest(cubin: bytes) -> bytes:
    return hashlib.sha256(cubin).hexdigest().encode()


def _run_nvrtc(name: str, source: str, headers: dict[bytes, bytes]) -> bytes:
    included = (len(headers), list(headers.values()), list(headers))
    program = check_cuda(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), *included))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]):
            log = bytearray(check_cuda(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {name}.cu:\n{log.decode(errors='replace')}")
        cubin = bytearray(check_cuda(nvrtc.nvrtcGetCUBINSize(program)))
        check_cuda(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
