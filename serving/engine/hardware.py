"""Finds this host's GPUs, through nvidia-smi so that neither torch nor a CUDA context is needed."""

import csv
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from serving.catalog.gpus import CPU, Gpu, all_gpus, find_gpu, gpu_with_capability
from serving.catalog.recipes import Recipe
from serving.errors import DoesNotFitError, EngineError, UsageError

_QUERY = "--query-gpu=index,uuid,name,compute_cap,memory.total,driver_version"


@dataclass(frozen=True)
class Device:
    index: int
    uuid: str
    name: str
    capability: tuple[int, int]
    memory_mib: int | None
    driver: str


def visible_devices(environment: Mapping[str, str]) -> list[Device]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES selects, in its order. Indices are nvidia-smi's."""
    devices = _all_devices(environment)
    selection = environment.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not devices:
        return devices
    visible = []
    for entry in (entry.strip() for entry in selection.split(",")):
        if entry in ("", "-1"):
            break
        matches = [
            d for d in devices if entry == str(d.index) or (entry.startswith("GPU-") and d.uuid.startswith(entry))
        ]
        if len(matches) != 1 or matches[0] in visible:
            raise UsageError(
                f"CUDA_VISIBLE_DEVICES entry '{entry}' is repeated or is not one of this host's {len(devices)} "
                "whole GPUs. `nvidia-smi -L` lists them."
            )
        visible.append(matches[0])
    return visible


def _all_devices(environment: Mapping[str, str]) -> list[Device]:
    if not (program := shutil.which("nvidia-smi", path=environment.get("PATH"))):
        return []
    try:
        result = subprocess.run(
            [program, _QUERY, "--format=csv,noheader,nounits"], capture_output=True, text=True, timeout=60, check=False
        )
    except subprocess.TimeoutExpired:
        raise EngineError("nvidia-smi timed out after 60 s. Check the NVIDIA driver.") from None
    output = (result.stdout + result.stderr).strip()
    if "No devices were found" in output:
        return []
    try:
        result.check_returncode()
        return [_device(*row) for row in csv.reader(result.stdout.strip().splitlines(), skipinitialspace=True)]
    except (subprocess.CalledProcessError, ValueError, TypeError):
        raise EngineError(f"nvidia-smi cannot list the GPUs. Check the NVIDIA driver. Its output: {output}") from None


def _device(index: str, uuid: str, name: str, capability: str, memory: str, driver: str) -> Device:
    major, minor = capability.split(".")
    return Device(int(index), uuid, name, (int(major), int(minor)), int(memory) if memory.isdecimal() else None, driver)


def choose_gpu(
    recipe: Recipe, requested: str | None, environment: Mapping[str, str], *, must_exist: bool = True
) -> tuple[Gpu, list[Device]]:
    """Return the GPU type to serve a recipe on, with its actual memory size, and the devices of that type."""
    wanted = find_gpu(requested) if requested else None
    if (wanted and wanted.card is None) or (not wanted and recipe.cpu_only):
        return find_gpu(CPU), []
    devices = visible_devices(environment)
    names = ", ".join(sorted({device.name for device in devices})) or "no NVIDIA GPU"
    if wanted is None:
        kinds = {gpu.name for device in devices if (gpu := gpu_with_capability(device.capability))}
        if len(kinds) > 1:
            raise UsageError(f"This host has {names}. Choose one kind with --gpu {' or --gpu '.join(sorted(kinds))}.")
        if not kinds and CPU not in recipe.gpus:
            supported = ", ".join(name for name, gpu in all_gpus().items() if gpu.card)
            raise DoesNotFitError(
                f"'{recipe.name}' needs a supported GPU ({supported}), and this host has {names}. "
                "The 'demo' recipe needs none, and `patchbay serve --dry-run --gpu NAME` shows a command."
            )
        wanted = find_gpu(kinds.pop() if kinds else CPU)
        if wanted.name not in recipe.gpus and CPU in recipe.gpus:
            wanted = find_gpu(CPU)
    if wanted.card is None or (requested and not must_exist):
        return wanted, []
    matching = [device for device in devices if device.capability == wanted.card.capability]
    if not matching:
        raise DoesNotFitError(f"The GPU is set to {wanted.name}, but this host has {names}. Change or drop --gpu.")
    return wanted.with_memory(min(device.memory_mib or wanted.card.memory_mib for device in matching)), matching


def device_environment(devices: list[Device]) -> dict[str, str]:
    """Return the variables that limit an engine to these devices. CUDA's own order can differ from nvidia-smi's."""
    if not devices:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(str(d.index) for d in devices)}
