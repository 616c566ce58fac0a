"""Estimates the memory that vLLM withholds from the KV cache, other than the weights.

vLLM measures this by a forward pass of its largest batch and by capturing CUDA graphs. Neither runs without a GPU, so
each term is computed from the built model's sizes. Releases that size the KV cache after warm-up also count attention
buffers and a step with prompt logprobs, and keep a margin.
"""

from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from serving.in_engine import versions
from serving.in_engine.fake_gpu.meta.contents import allocator

_MIB = 1 << 20
# Outside torch's allocator: loaded kernels and library handles, and with several GPUs the NCCL buffers.
_LIBRARY_BYTES = 256 * _MIB
_COLLECTIVE_BYTES = 768 * _MIB
_GRAPH_BYTES_PER_LAYER = 128 * 1024
# The model's input, the residual, the normalized input and a layer's output are live at once.
_HIDDEN_STATES = 4
_PROMPT_LOGITS_ROWS = 1024


def estimate_reserve(config: Any, runner: Any, models: list[nn.Module], weights: int) -> int:
    """Returns the reserve that vLLM's profiling run would measure, before the KV cache exists."""
    # vllm-omni's workers reserve no memory for CUDA graphs.
    is_omni = hasattr(config.model_config, "model_stage")
    measures_graphs_later = versions.sizes_cache_after_warm_up(config.cache_config)
    with_graphs = envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS and not is_omni and not measures_graphs_later
    return (
        _persistent_bytes(config, models, weights)
        + _peak_activation_bytes(config, runner, models)
        + _cuda_graph_bytes(config) * with_graphs
    )


def reserve_after_warm_up(config: Any, runner: Any, models: list[nn.Module], weights: int, cache: int) -> int:
    """Returns the part of vLLM's memory budget that goes to neither the weights nor the KV cache.

    Call it after attention is set up. `cache` is the bytes of KV cache that were allocated for that.
    """
    free, total = torch.cuda.mem_get_info()
    budget = int(total * versions.gpu_memory_utilization(config.cache_config))
    resident = weights + _persistent_bytes(config, models, weights + cache) + _cuda_graph_bytes(config)
    transient = max(_peak_activation_bytes(config, runner, models), _prompt_logprobs_bytes(config, runner))
    cache_bytes = versions.kv_cache_bytes_after_warm_up(
        free_at_start=free, budget=budget, resident=resident, transient=transient
    )
    # vLLM's formula clamps at zero, so compute the shortfall here.
    return budget - weights - cache_bytes if cache_bytes else max(budget - weights, resident - weights + transient)


def _persistent_bytes(config: Any, models: list[nn.Module], counted: int) -> int:
    """Bytes that stay allocated between steps. The model runner's buffers are counted from real allocations."""
    modules = [module for model in models for module in model.modules()]
    workspace = _workspace_bytes(config, modules, config.scheduler_config.max_num_batched_tokens)
    outside_torch = _LIBRARY_BYTES + _COLLECTIVE_BYTES * (config.parallel_config.world_size_across_dp > 1)
    return int(max(0, allocator.allocated - counted) + workspace + outside_torch)


def _peak_activation_bytes(config: Any, runner: Any, models: list[nn.Module]) -> int:
    modules = [module for model in models for module in model.modules()]
    tokens = config.scheduler_config.max_num_batched_tokens
    return max(
        _layer_peak_bytes(config, modules, tokens),
        _sampler_bytes(config, runner),
        _encoder_bytes(config, runner, models[0], tokens),
    )


def _prompt_logprobs_bytes(config: Any, runner: Any) -> int:
    """Bytes of a full batch's hidden states and the logits of one chunk of them."""
    model, tokens = config.model_config, config.scheduler_config.max_num_batched_tokens
    if not model.max_logprobs or runner.is_pooling_model or not runner.is_last_pp_rank:
        return 0
    logits = min(tokens, _PROMPT_LOGITS_ROWS) * model.get_vocab_size()
    return int((tokens * model.get_hidden_size() + logits) * model.dtype.itemsize)


def _workspace_bytes(config: Any, modules: list[nn.Module], tokens: int) -> int:
    """Bytes of the workspace that all layers share. MoE needs two intermediates for each token-expert pair."""
    sizes = [0]
    for experts in (module.moe_config for module in modules if isinstance(module, RoutedExperts)):
        width, hidden = experts.intermediate_size_per_partition, experts.hidden_dim
        first = width * (2 if experts.is_act_and_mul else 1)
        routed_tokens = tokens * config.parallel_config.data_parallel_size * experts.experts_per_token
        sizes.append(routed_tokens * (max(width, hidden) + max(first, hidden)) * config.model_config.dtype.itemsize)
    # The sparse attention indexer gathers its FP8 keys, each with a 4-byte scale.
    indexers = (module for module in modules if hasattr(module, "max_total_seq_len") and hasattr(module, "head_dim"))
    return int(max(sizes + [indexer.max_total_seq_len * (indexer.head_dim + 4) for indexer in indexers]))


def _layer_peak_bytes(config: Any, modules: list[nn.Module], tokens: int) -> int:
    """Peak activation bytes in a layer: the widest projection and its activation, or attention's worst case."""
    item = config.model_config.dtype.itemsize
    peaks = [1.5 * tokens * _max_output_size(modules) * item]
    for module in modules:
        if hasattr(module, "max_total_seq_len"):
            peaks.append(envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * _MIB)
        elif context := getattr(module, "chunked_prefill_workspace_size", None):
            peaks.append(context * module.num_heads * (module.qk_nope_head_dim + module.v_head_dim) * item)
    return int(tokens * _HIDDEN_STATES * config.model_config.get_hidden_size() * item + max(peaks))


def _sampler_bytes(config: Any, runner: Any) -> int:
    """Bytes of each sequence's logits and their float32 copies. The V1 runner also sorts them for top-k and top-p."""
    scheduler = config.scheduler_config
    copies = 4 if hasattr(runner, "input_batch") else 1
    logits = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens) * config.model_config.get_vocab_size()
    return int(logits * (config.model_config.dtype.itemsize + 4 * copies))


def _encoder_bytes(config: Any, runner: Any, model: nn.Module, tokens: int) -> int:
    """Peak bytes of the multimodal encoder, for one batch of tokens. Several patches merge into one token."""
    if not getattr(runner, "supports_mm_inputs", False) or config.model_config.multimodal_config.skip_mm_profiling:
        return 0
    prefixes = _tower_names(model)
    towers = [module for name, module in model.named_modules() if name.startswith(prefixes)]
    vision = getattr(config.model_config.hf_config, "vision_config", None)
    side = getattr(vision, "pooling_kernel_size", None) or getattr(vision, "spatial_merge_size", 2)
    return int(tokens * side**2 * 3 * _max_output_size(towers) * config.model_config.dtype.itemsize)


def _tower_names(model: nn.Module) -> tuple[str, ...]:
    marked = ((name, getattr(module, "_tower_model_names", ())) for name, module in model.named_modules())
    return tuple(f"{name}.{tower}".lstrip(".") for name, towers in marked for tower in towers)


def _max_output_size(modules: list[nn.Module]) -> int:
    linear = (module for module in modules if isinstance(module, LinearBase | nn.Linear))
    return max(
        (getattr(m, "output_size_per_partition", None) or getattr(m, "out_features", 0) for m in linear), default=0
    )


def _cuda_graph_bytes(config: Any) -> int:
    """Bytes of CUDA graphs: one for each capture size and mode, with a node for each kernel of each layer."""
    compilation, mode = config.compilation_config, config.compilation_config.cudagraph_mode
    if mode is CUDAGraphMode.NONE:
        return 0
    sizes = compilation.cudagraph_capture_sizes or []
    decode_sizes = [
        size for size in sizes if size <= config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    ]
    graphs = len(sizes) * mode.has_piecewise_cudagraphs() + len(decode_sizes) * mode.has_full_cudagraphs()
    return int(graphs * config.model_config.get_num_layers(config.parallel_config) * _GRAPH_BYTES_PER_LAYER)
