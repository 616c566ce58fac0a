"""What the plugin needs to know about vLLM and its platform, where the pinned releases differ."""

from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.platforms import current_platform

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.patchbay")


def on_hopper() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


def uses_breakable_cudagraphs(compilation_config: Any) -> bool:
    """Older releases have only the environment variable."""
    return bool(getattr(compilation_config, "use_breakable_cudagraph", envs.VLLM_USE_BREAKABLE_CUDAGRAPH))


def cudagraph_mode(forward_context: Any) -> Any:
    """The older release's V2 model runner gives the mode as NONE while it captures a full graph."""
    mode = forward_context.cudagraph_runtime_mode
    return CUDAGraphMode.FULL if mode == CUDAGraphMode.NONE and torch.cuda.is_current_stream_capturing() else mode


def has_pruned_experts(moe_config: Any) -> bool:
    """Older releases cannot prune experts to constants."""
    return bool(getattr(moe_config, "require_partial_expert_execution", False))
