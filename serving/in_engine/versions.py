"""What differs between the pinned vLLM releases. Each function goes by what the release offers, not by its number.

vLLM is imported only inside the functions, since stand-ins have to be in place before it is.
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
    """A release that looks for nvcc before it chooses DeepGEMM finds one, as it would in the image."""
    from vllm.utils import deep_gemm

    if hasattr(deep_gemm, "_deep_gemm_nvcc_path"):
        deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: None
        deep_gemm.is_deep_gemm_supported.cache_clear()


def use_nccl_for_pipeline() -> None:
    """A release that can copy between pipeline stages directly would map its peers' memory through the driver."""
    if has_module("vllm.distributed.pp_transport"):
        os.environ["VLLM_PP_TRANSPORT"] = "nccl"


def sends_topk_indices(model: Any) -> bool:
    """Whether a sparse attention's choice of tokens goes on to the next pipeline stage."""
    return any("topk_indices" in getattr(module, "pp_buffers", ()) for module in model.modules())


def is_multimodal(model_config: Any) -> bool:
    """False for a text model, and for one whose every kind of media is switched off."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    ask = getattr(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", None)
    return bool(ask(model_config) if ask else model_config.supports_multimodal_inputs)


def make_dummy_encoder_inputs(budget: Any) -> None:
    """Put the made-up media with which a start profiles its encoder through the processor."""
    from vllm.multimodal import MULTIMODAL_REGISTRY, encoder_budget

    if hasattr(budget, "get_dummy_encoder_profile_inputs"):
        budget.get_dummy_encoder_profile_inputs()
    else:
        encoder_budget.get_dummy_encoder_profile_inputs(MULTIMODAL_REGISTRY, budget)


def kv_cache_layers(worker: Any) -> dict[str, Any]:
    """What each layer asks of the KV cache, in the form that `plan_kv_cache` takes."""
    ask = getattr(worker, "get_kv_cache_layer_configs", None) or worker.get_kv_cache_spec
    return dict(ask())


def plan_kv_cache(
    config: Any, layers: list[dict[str, Any]], layouts: list[Any], room: list[int]
) -> tuple[Any, list[Any]]:
    """The engine core's planning: the scheduler's plan, and each rank's. Each list has one entry for each rank."""
    from vllm.v1.engine import core

    every_layer = [layer for rank in layers for layer in rank.values()]
    if hasattr(core, "register_all_kvcache_specs"):
        core.register_all_kvcache_specs(config)
        core.resolve_kv_cache_layout(config, layouts, every_layer)
        plans = core.get_kv_cache_configs(config, layers, room)
        return core.generate_scheduler_kv_cache_config(plans), plans
    core.resolve_kv_cache_layout(config, layouts, every_layer)
    groups = core.get_global_kv_cache_groups(config, layers)
    config.adjust_dcp_kv_cache_interleave_size(groups)
    # One rank of a pipeline may be planned alone.
    stages = min(config.parallel_config.pipeline_parallel_size, len(layers))
    with mock.patch.object(config.parallel_config, "pipeline_parallel_size", stages):
        scheduled, plans = core.plan_kv_cache(config, layers, room, groups)
    block_size, hash_block_size = core.resolve_kv_cache_block_sizes(scheduled, config)
    alignment = core.resolve_cache_hit_alignment_tokens(scheduled, config, block_size, hash_block_size)
    for plan in (scheduled, *plans):
        plan.hash_block_size, plan.cache_hit_alignment_tokens = hash_block_size, alignment
    return scheduled, plans


def gpu_memory_utilization(cache_config: Any) -> float:
    """The share of the card that vLLM may use, with its default filled in."""
    return float(getattr(cache_config, "resolved_gpu_memory_utilization", cache_config.gpu_memory_utilization))


def sizes_cache_after_warm_up(cache_config: Any) -> bool:
    """Otherwise the KV cache is sized beforehand, from one profiled pass and an estimate for the CUDA graphs."""
    return bool(getattr(cache_config, "enable_extensible_kv_cache", False))


def allocate_kv_cache(worker: Any, plan: Any) -> int:
    """Have the worker allocate its whole cache through torch. Returns the bytes, if it is sized again afterwards."""
    if not sizes_cache_after_warm_up(worker.cache_config):
        worker.initialize_from_config(plan)
        return 0
    # A cache that grows after the warm-up would map its pages through the driver.
    with mock.patch.object(worker.cache_config, "enable_extensible_kv_cache", new=False):
        worker.initialize_from_config(plan)
    # All of the plan's tensors describe one allocation.
    return max((tensor.size for tensor in plan.kv_cache_tensors if not tensor.host_resident), default=0)


def kv_cache_bytes_after_warm_up(*, free_at_start: int, budget: int, resident: int, transient: int) -> int:
    """vLLM's own rule for the bytes of such a cache, which keeps a margin free on the card."""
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
    """The scheduler's view of a cache for one layer of full attention."""
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(kv, "FullAttentionSpec"):
        return kv.KVCacheConfig(blocks, [], [kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))])
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheConfig(blocks, [], [kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, manager, block_size)])
