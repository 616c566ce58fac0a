"""Rejects an NVIDIA driver that is too old for an engine's CUDA libraries, or for the PTX that it would run."""

import subprocess
import sys
from collections.abc import Mapping

from serving.catalog.gpus import PtxKernel
from serving.catalog.pin import current_pin
from serving.catalog.plan import LaunchPlan
from serving.catalog.recipes import load_recipe
from serving.catalog.releases import vllm_release
from serving.engine.launch import Launch
from serving.errors import EngineError

CudaVersion = tuple[int, int]

# The driver branch that came with each CUDA version, from NVIDIA's release notes.
DRIVER_BRANCHES: dict[CudaVersion, int] = {
    (12, 0): 525,
    (12, 8): 570,
    (12, 9): 575,
    (13, 0): 580,
    (13, 1): 590,
    (13, 2): 595,
}
_MIN_BRANCH_FOR_COMPATIBILITY = 535
_COMPATIBILITY = "VLLM_ENABLE_CUDA_COMPATIBILITY"
_PRINT_LIBCUDA_VERSION = (
    "import ctypes; version = ctypes.c_int(); "
    "ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(version)); print(version.value)"
)


def check_driver(launch: Launch, environment: Mapping[str, str]) -> None:
    if not launch.devices or not (branch := launch.devices[0].driver.partition(".")[0]).isdecimal():
        return
    device, plan = launch.devices[0], launch.plan
    vllm = plan.vllm or current_pin().vllm
    kernel = next((kernel for kernel in plan.gpu.ptx_kernels if _uses_kernel(plan, kernel)), None)
    cuda = _needed_cuda(_engine_cuda(vllm, environment), kernel)
    if int(branch) >= (needed := _branch_of(cuda)):
        return
    remedies = ["Upgrade the host's driver"]
    if "GeForce" not in device.name and int(branch) >= _MIN_BRANCH_FOR_COMPATIBILITY:
        if (
            environment.get(_COMPATIBILITY, "").strip().lower() in ("1", "true")
            or _libcuda_version(environment) >= cuda
        ):
            return
        remedies.append(f"set {_COMPATIBILITY}=1 to use CUDA's compatibility libraries")
    for other in current_pin().vllm_versions(plan.engine):
        if other != vllm and int(branch) >= _branch_of(_needed_cuda(vllm_release(other).cuda, kernel)):
            remedies.append(f"use vLLM {other} (--vllm {other}, or the image whose tag ends in -vllm{other})")
    what = f"{kernel.name} on the {device.name}, as PTX of CUDA {cuda[0]}.{cuda[1]}" if kernel else f"CUDA {cuda[0]}"
    raise EngineError(
        f"The NVIDIA driver is {device.driver}, and vLLM {vllm} needs {needed} or later for {what}. "
        f"{', or '.join(remedies)}."
    )


def _uses_kernel(plan: LaunchPlan, kernel: PtxKernel) -> bool:
    return (
        kernel.is_for_every_model
        or any(plan.name == name or plan.checkpoint == load_recipe(name).checkpoint for name in kernel.recipes)
        or any(plan.option(option) == value for option, value in kernel.options.items())
    )


def _engine_cuda(vllm: str, environment: Mapping[str, str]) -> CudaVersion:
    """Return the engine's CUDA version. An image with another major version, like -cu129, has another wheel too."""
    own = vllm_release(vllm).cuda
    major, minor, *_ = [*environment.get("CUDA_VERSION", "").split("."), ""]
    if environment.get("PATCHBAY_ENGINE_PYTHON") and major.isdecimal() and int(major) != own[0]:
        return int(major), int(minor) if minor.isdecimal() else 0
    return own


def _needed_cuda(built_with: CudaVersion, kernel: PtxKernel | None) -> CudaVersion:
    """Return the CUDA version that the driver must support: the major version for SASS, the exact one for PTX."""
    return built_with if kernel else (built_with[0], 0)


def _branch_of(cuda: CudaVersion) -> int:
    return max((branch for version, branch in DRIVER_BRANCHES.items() if version <= cuda), default=0)


def _libcuda_version(environment: Mapping[str, str]) -> CudaVersion:
    """Return the version of the libcuda that the engine loads. Compatibility libraries make it exceed nvidia-smi's."""
    command = [sys.executable, "-I", "-S", "-c", _PRINT_LIBCUDA_VERSION]
    version = int(subprocess.run(command, env=environment, capture_output=True, check=False).stdout or 0)
    return version // 1000, version % 1000 // 10
