"""Estimates what vLLM holds back from the KV cache besides the weights.

vLLM measures this with one forward pass of its largest batch, and then by capturing CUDA graphs. Neither can run
without a GPU, so each term of that measurement is worked out from the built model's sizes.
"""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from serving.in_engine.stand_ins.meta.contents import allocator

_MIB = 1 << 20
_LIBRARIES = 256 * _MIB
_COMMUNICATORS = 1024 * _MIB
_PER_GRAPH_AND_LAYER = 128 * 1024
_ENCODER = 1024 * _MIB


def estimate_reserve(config: Any, models: list[nn.Module], weights: int) -> int:
    modules = [module for model in models for module in model.modules()]
    tokens = config.scheduler_config.max_num_batched_tokens
    buffers = max(0, allocator.allocated - weights)
    terms = {
        "buffers": buffers,
        "workspace": _workspace(config, modules, tokens),
        "forward": _forward(config, modules, tokens),
        "sampler": _sampler(config),
    }
    print("TERMS", {k: round(v / 2**30, 3) for k, v in terms.items()})
    return buffers + terms["workspace"] + max(terms["forward"], terms["sampler"]) + _LIBRARIES


def _workspace(config: Any, modules: list[nn.Module], tokens: int) -> int:
    sizes = [0]
    for experts in (module.moe_config for module in modules if isinstance(module, RoutedExperts)):
        width, hidden = experts.intermediate_size_per_partition, experts.hidden_dim
        first = width * (2 if experts.is_act_and_mul else 1)
        sizes.append(tokens * experts.experts_per_token * (max(width, hidden) + max(first, hidden)))
    return int(max(sizes) * config.model_config.dtype.itemsize)


def _forward(config: Any, modules: list[nn.Module], tokens: int) -> int:
    widest = max((getattr(m, "output_size_per_partition", 0) for m in modules if isinstance(m, LinearBase)), default=0)
    return int(tokens * (4 * config.model_config.get_hidden_size() + 1.5 * widest) * config.model_config.dtype.itemsize)


def _sampler(config: Any) -> int:
    return int(config.scheduler_config.max_num_seqs * config.model_config.get_vocab_size() * 6)
