"""Compatibility shims for the pinned vLLM releases. They detect features and never compare version numbers.

vLLM is imported only inside the functions, because the fake GPU must be installed first.
"""

import importlib.util
import os
from typing import Any
from unittest import mock


def has_module(module: str) -> bool:
    """Whether this release has the module. Its parent packages get imported."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def assume_cuda_toolkit() -> None:
    """Fake nvcc for a release that looks for it before choosing DeepGEMM. The image has nvcc."""
    from vllm.utils import deep_gemm

    if hasattr(deep_gemm, "_deep_gemm_nvcc_path"):
        deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: None
        deep_gemm.is_deep_gemm_supported.cache_clear()


def use_nccl_for_pipeline() -> None:
    """Use NCCL between pipeline stages. Direct copies would map the peers' memory through the CUDA driver."""
    if has_module("vllm.distributed.pp_transport"):
        os.environ["VLLM_PP_TRANSPORT"] = "nccl"


def sends_topk_indices(model: Any) -> bool:
    """Whether sparse attention's top-k indices are sent to the next pipeline stage."""
    return any("topk_indices" in getattr(module, "pp_buffers", ()) for module in model.modules())


def kv_cache_layers(worker: Any) -> dict[str, Any]:
    """Return each layer's KV cache spec, in the form that `plan_kv_cache` takes."""
    method = getattr(worker, "get_kv_cache_layer_configs", None) or worker.get_kv_cache_spec
    return dict(method())


def plan_kv_cache(
    config: Any, layers: list[dict[str, Any]], layouts: list[Any], available_bytes: list[int]
) -> tuple[Any, list[Any]]:
    """Plan the KV cache as the engine core does. Return the scheduler's config and each rank's.

    Each list has one entry per rank.
    """
    from vllm.v1.engine import core

    every_layer = [layer for rank in layers for layer in rank.values()]
    if hasattr(core, "register_all_kvcache_specs"):
        core.register_all_kvcache_specs(config)
        core.resolve_kv_cache_layout(config, layouts, every_layer)
        plans = core.get_kv_cache_configs(config, layers, available_bytes)
        return core.generate_scheduler_kv_cache_config(plans), plans
    core.resolve_kv_cache_layout(config, layouts, every_layer)
    groups = core.get_global_kv_cache_groups(config, layers)
    config.adjust_dcp_kv_cache_interleave_size(groups)
    # One rank of a pipeline may be planned alone.
    stages = min(config.parallel_config.pipeline_parallel_size, len(layers))
    with mock.patch.object(config.parallel_config, "pipeline_parallel_size", stages):
        scheduled, plans = core.plan_kv_cache(config, layers, available_bytes, groups)
    block_size, hash_block_size = core.resolve_kv_cache_block_sizes(scheduled, config)
    alignment = core.resolve_cache_hit_alignment_tokens(scheduled, config, block_size, hash_block_size)
    for plan in (scheduled, *plans):
        plan.hash_block_size, plan.cache_hit_alignment_tokens = hash_block_size, alignment
    return scheduled, plans


def gpu_memory_utilization(cache_config: Any) -> float:
    """Return --gpu-memory-utilization, with vLLM's default resolved."""
    return float(getattr(cache_config, "resolved_gpu_memory_utilization", cache_config.gpu_memory_utilization))


def sizes_cache_after_warm_up(cache_config: Any) -> bool:
    """Whether the KV cache is sized after warm-up, and not from a profile run and an estimate for CUDA graphs."""
    return bool(getattr(cache_config, "enable_extensible_kv_cache", False))


def allocate_kv_cache(worker: Any, plan: Any) -> int:
    """Allocate the worker's whole KV cache through torch. Return its bytes if it is resized later, or else 0."""
    if not sizes_cache_after_warm_up(worker.cache_config):
        worker.initialize_from_config(plan)
        return 0
    # A cache that grows after the warm-up would map its pages through the driver.
    with mock.patch.object(worker.cache_config, "enable_extensible_kv_cache", new=False):
        worker.initialize_from_config(plan)
    # All of the plan's tensors describe one allocation.
    return max((tensor.size for tensor in plan.kv_cache_tensors if not tensor.host_resident), default=0)


def kv_cache_bytes_after_warm_up(*, free_at_start: int, budget: int, resident: int, transient: int) -> int:
    """Return vLLM's size for a KV cache that is sized after warm-up, which leaves a margin of GPU memory free."""
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    return int(
        measure_kv_cache_bytes(
            init_free_memory=free_at_start,
            free_memory=free_at_start - resident,
            committed_bytes=0,
            requested_memory=budget,
            transient_peak_bytes=transient,
        )
    )


def one_layer_kv_cache(blocks: int, block_size: int) -> Any:
    """Return the scheduler's KV cache config for one full-attention layer."""
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(kv, "FullAttentionSpec"):
        return kv.KVCacheConfig(blocks, [], [kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))])
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheConfig(blocks, [], [kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, manager, block_size)])
