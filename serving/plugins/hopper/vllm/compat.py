"""What the plugin needs to know about vLLM and its platform, where the pinned releases differ."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.patchbay")


def on_hopper() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


def uses_breakable_cudagraphs(compilation_config: Any) -> bool:
    """Older releases have only the environment variable."""
    return bool(getattr(compilation_config, "use_breakable_cudagraph", envs.VLLM_USE_BREAKABLE_CUDAGRAPH))


def attention_impls(attention: Any) -> list[Any]:
    """The backends that an attention layer may run. In newer releases one layer can have several."""
    return list(getattr(attention.impl, "get_impl_variants", lambda: [attention.impl])())


def gemma4_experts(layer: Any) -> tuple[Any, Tensor]:
    """Returns the MoE runner and its per-expert scales. Older releases keep both in a `moe` module."""
    moe = getattr(layer, "moe", None)
    return (moe or layer).experts, (moe or layer.router).per_expert_scale


def marlin_workspace(layer: Any) -> Tensor | None:
    """Marlin's locks, or None in newer releases, which keep them per stream."""
    return getattr(layer, "workspace", None)


def has_pruned_experts(moe_config: Any) -> bool:
    """Older releases cannot prune experts to constants."""
    return bool(getattr(moe_config, "require_partial_expert_execution", False))
