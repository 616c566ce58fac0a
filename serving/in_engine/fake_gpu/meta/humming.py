"""Humming's own view of the card, and its repacking kernels. It works out the shapes of their results itself."""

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

    card = torch.cuda.get_device_properties(0)
    device.current_device._value = SimpleNamespace(
        index=0,
        name=card.name,
        is_ppu=False,
        sm_count=card.multi_processor_count,
        sm_major=card.major,
        sm_minor=card.minor,
        sm_version=10 * card.major + card.minor,
        max_smem_size=card.shared_memory_per_block_optin,
        max_threads_per_sm=card.max_threads_per_multi_processor,
        l2_cache_size=0,  # sizes only a passing buffer
    )
    device.DeviceInfo.__new__ = constant(device.current_device)
    vars(weight).update({name: constant(constant(None)) for name in vars(weight) if name.endswith("Kernel")})
    # Choosing a tiling for every batch size takes seconds, and no batch is run.
    tune.get_heuristics_config = constant([])
