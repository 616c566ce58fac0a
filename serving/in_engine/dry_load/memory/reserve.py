"""Estimates what vLLM holds back from the KV cache besides the weights.

vLLM measures this with one forward pass of its largest batch, and then by capturing CUDA graphs. Neither can run
without a GPU, so each term of that measurement is worked out from the sizes of the built model. A release that sizes
the cache after its warm-up also counts attention's buffers and a step with prompt log-probabilities, and keeps a
margin.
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
# Outside torch's allocator: loaded kernels and library handles, and with several GPUs the buffers of the collectives.
_LIBRARIES = 256 * _MIB
_COLLECTIVES = 768 * _MIB
_GRAPH_BYTES_PER_LAYER = 128 * 1024
# The residual, the normed input and a layer's output are alive together, beside the model's input.
_HIDDEN_STATES = 4
_PROMPT_LOGITS_ROWS = 1024


def estimate_reserve(config: Any, runner: Any, models: list[nn.Module], weights: int) -> int:
    """As vLLM profiles it before the cache exists."""
    # vllm-omni's workers do not hold memory back for graphs.
    is_omni = hasattr(config.model_config, "model_stage")
    measures_graphs_later = versions.sizes_cache_after_warm_up(config.cache_config)
    with_graphs = envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS and not is_omni and not measures_graphs_later
    return _kept(config, models, weights) + _peak(config, runner, models) + _graphs(config) * with_graphs


def reserve_after_warm_up(config: Any, runner: Any, models: list[nn.Module], weights: int, cache: int) -> int:
    """What vLLM's share of the card gives neither to the weights nor to the cache.

    Call it once attention is set up, with the bytes that the cache was given for that.
    """
    free, total = torch.cuda.mem_get_info()
    budget = int(total * versions.gpu_memory_utilization(config.cache_config))
    resident = weights + _kept(config, models, weights + cache) + _graphs(config)
    transient = max(_peak(config, runner, models), _prompt_logprobs(config, runner))
    room = versions.kv_cache_bytes_after_warm_up(
        free_at_start=free, budget=budget, resident=resident, transient=transient
    )
    # With no room at all, the rule does not say how much is lacking.
    return budget - weights - room if room else max(budget - weights, resident - weights + transient)


def _kept(config: Any, models: list[nn.Module], counted: int) -> int:
    """What stays taken between steps. The runner's buffers are real: the worker has allocated them."""
    modules = [module for model in models for module in model.modules()]
    workspace = _workspace(config, modules, config.scheduler_config.max_num_batched_tokens)
    outside_torch = _LIBRARIES + _COLLECTIVES * (config.parallel_config.world_size_across_dp > 1)
    return int(max(0, allocator.allocated - counted) + workspace + outside_torch)


def _peak(config: Any, runner: Any, models: list[nn.Module]) -> int:
    modules = [module for model in models for module in model.modules()]
    tokens = config.scheduler_config.max_num_batched_tokens
    return max(
        _layer_peak(config, modules, tokens), _sampler(config, runner), _encoder(config, runner, models[0], tokens)
    )


def _prompt_logprobs(config: Any, runner: Any) -> int:
    """A whole batch's hidden states, and the logits of a slice of them."""
    model, tokens = config.model_config, config.scheduler_config.max_num_batched_tokens
    if not model.max_logprobs or runner.is_pooling_model or not runner.is_last_pp_rank:
        return 0
    logits = min(tokens, _PROMPT_LOGITS_ROWS) * model.get_vocab_size()
    return int((tokens * model.get_hidden_size() + logits) * model.dtype.itemsize)


def _workspace(config: Any, modules: list[nn.Module], tokens: int) -> int:
    """One buffer serves all layers. Experts need two intermediate results for each token and each expert it visits."""
    sizes = [0]
    for experts in (module.moe_config for module in modules if isinstance(module, RoutedExperts)):
        width, hidden = experts.intermediate_size_per_partition, experts.hidden_dim
        first = width * (2 if experts.is_act_and_mul else 1)
        visits = tokens * config.parallel_config.data_parallel_size * experts.experts_per_token
        sizes.append(visits * (max(width, hidden) + max(first, hidden)) * config.model_config.dtype.itemsize)
    # A sparse attention's indexer gathers its FP8 keys, each with a scale.
    indexers = (module for module in modules if hasattr(module, "max_total_seq_len") and hasattr(module, "head_dim"))
    return int(max(sizes + [indexer.max_total_seq_len * (indexer.head_dim + 4) for indexer in indexers]))


def _layer_peak(config: Any, modules: list[nn.Module], tokens: int) -> int:
    """The widest projection with its activation, or the buffer that an attention layer claims for its worst case."""
    item = config.model_config.dtype.itemsize
    claims = [1.5 * tokens * _widest(modules) * item]
    for module in modules:
        if hasattr(module, "max_total_seq_len"):
            claims.append(envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * _MIB)
        elif context := getattr(module, "chunked_prefill_workspace_size", None):
            claims.append(context * module.num_heads * (module.qk_nope_head_dim + module.v_head_dim) * item)
    return int(tokens * _HIDDEN_STATES * config.model_config.get_hidden_size() * item + max(claims))


def _sampler(config: Any, runner: Any) -> int:
    """Logits for every sequence, and their float32 copies. The older runner also sorts them for top-k and top-p."""
    scheduler = config.scheduler_config
    copies = 4 if hasattr(runner, "input_batch") else 1
    logits = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens) * config.model_config.get_vocab_size()
    return int(logits * (config.model_config.dtype.itemsize + 4 * copies))


def _encoder(config: Any, runner: Any, model: nn.Module, tokens: int) -> int:
    """vLLM encodes as much media as one batch can take. Several patches make one token."""
    if not getattr(runner, "supports_mm_inputs", False) or config.model_config.multimodal_config.skip_mm_profiling:
        return 0
    prefixes = _tower_names(model)
    towers = [module for name, module in model.named_modules() if name.startswith(prefixes)]
    vision = getattr(config.model_config.hf_config, "vision_config", None)
    side = getattr(vision, "pooling_kernel_size", None) or getattr(vision, "spatial_merge_size", 2)
    return int(tokens * side**2 * 3 * _widest(towers) * config.model_config.dtype.itemsize)


def _tower_names(model: nn.Module) -> tuple[str, ...]:
    marked = ((name, getattr(module, "_tower_model_names", ())) for name, module in model.named_modules())
    return tuple(f"{name}.{tower}".lstrip(".") for name, towers in marked for tower in towers)


def _widest(modules: list[nn.Module]) -> int:
    linear = (module for module in modules if isinstance(module, LinearBase | nn.Linear))
    return max(
        (getattr(m, "output_size_per_partition", None) or getattr(m, "out_features", 0) for m in linear), default=0
    )


def _graphs(config: Any) -> int:
    """Each batch size gets a graph for each mode, and a graph holds a node for each kernel of each layer."""
    compilation, mode = config.compilation_config, config.compilation_config.cudagraph_mode
    if mode is CUDAGraphMode.NONE:
        return 0
    sizes = compilation.cudagraph_capture_sizes or []
    decode_sizes = [
        size for size in sizes if size <= config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    ]
    graphs = len(sizes) * mode.has_piecewise_cudagraphs() + len(decode_sizes) * mode.has_full_cudagraphs()
    return int(graphs * config.model_config.get_num_layers(config.parallel_config) * _GRAPH_BYTES_PER_LAYER)
