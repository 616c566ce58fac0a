"""Fakes Humming's device queries and repack kernels. Humming computes the shapes of their results itself."""

import importlib.util
from types import SimpleNamespace

import torch

from serving.in_engine import versions
from serving.in_engine.fake_gpu.meta import constant


def install() -> None:
    if not importlib.util.find_spec("humming") or not versions.has_module("humming.device"):
        return
    from humming import device, tune
    from humming.ops import weight

    gpu = torch.cuda.get_device_properties(0)
    device.current_device._value = SimpleNamespace(
        index=0,
        name=gpu.name,
        is_ppu=False,
        sm_count=gpu.multi_processor_count,
        sm_major=gpu.major,
        sm_minor=gpu.minor,
        sm_version=10 * gpu.major + gpu.minor,
        max_smem_size=gpu.shared_memory_per_block_optin,
        max_threads_per_sm=gpu.max_threads_per_multi_processor,
        l2_cache_size=0,  # affects only the size of a temporary buffer
    )
    device.DeviceInfo.__new__, device.DeviceInfo.__init__ = constant(device.current_device), constant(None)
    vars(weight).update({name: constant(constant(None)) for name in vars(weight) if name.endswith("Kernel")})
    # Choosing a tiling for every batch size takes seconds, and no batch is run.
    tune.get_heuristics_config = constant([])
