"""Chooses the fused version of one module, in a model that vLLM runs without torch.compile."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.support import UnsupportedLayerError
from serving.plugins.hopper.models.base import FusedModule, class_name, log_fusion, log_rejection

# Imported on use, since each needs parts of vLLM that only the releases with its hook have.
MODULES = {
    "vllm.models.deepseek_v32.nvidia.model.DeepseekV32DecoderLayer": ("glm", "GlmLayer"),
    "vllm.model_executor.models.qwen3_next.Qwen3NextSparseMoeBlock": ("qwen3_next", "Qwen3NextMoe"),
}


def fuse_module(module: Any) -> Callable[..., Any] | None:
    """`module`'s class must be in MODULES."""
    file, name = MODULES[class_name(module)]
    family: type[FusedModule] = getattr(import_module(f"{__package__}.{file}"), name)
    try:
        fused = family(module)
    except UnsupportedLayerError as feature:
        log_rejection(family.PART, str(feature))
        return None
    load_kernels(fused.kernels)
    log_fusion(family.PART)
    return fused
