"""Inspects a built model for the backend, quantization and memory of each layer."""

import sys
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.v1.worker.workspace import current_workspace_manager

from serving.in_engine.fake_gpu.meta.contents import storage_state, uncounted
from serving.messages.dry_load import LayerInfo

# Reaches layer.quant_method.w13_precision_config.weight_scale.storage.data, with one level to spare.
_WRAPPER_DEPTH = 6


def record_lookup_names() -> None:
    """Makes embeddings and LM heads record their prefix, as linear and expert layers already do."""
    build = vocab_parallel_embedding.resolve_quant_method

    def build_and_record(quant_config: Any, layer: nn.Module, prefix: str) -> Any:
        layer.lookup_name = prefix
        return build(quant_config, layer, prefix=prefix)

    vocab_parallel_embedding.resolve_quant_method = build_and_record


def is_quantized(module: nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and "Unquantized" not in type(method).__name__


def describe(name: str, module: nn.Module) -> LayerInfo:
    known = (getattr(module, attribute, None) for attribute in ("lookup_name", "prefix", "layer_name"))
    return LayerInfo(
        name=name,
        lookup_name=next((lookup for lookup in known if isinstance(lookup, str)), None),
        quantized=is_quantized(module),
        is_experts=isinstance(module, RoutedExperts),
    )


def parameter_bytes(modules: list[nn.Module]) -> int:
    return sum(contents.size for contents in {storage_state(p) for module in modules for p in module.parameters()})


def expert_bytes(layer: nn.Module) -> int:
    """Bytes of an expert layer, including weights that a backend has moved out of parameters into wrappers."""
    stacked = (
        t for t in _tensors_in(layer, _WRAPPER_DEPTH, set()) if t.dim() > 1 and len(t) == layer.local_num_experts
    )
    return sum(contents.size for contents in set(map(storage_state, (*layer.parameters(), *stacked))))


def _tensors_in(holder: object, depth: int, seen: set[tuple[int, int]]) -> Iterator[torch.Tensor]:
    if isinstance(holder, torch.Tensor):
        yield holder
    elif depth and (id(holder), depth) not in seen and not isinstance(holder, type | ModuleType):
        seen.add((id(holder), depth))
        for value in list(getattr(holder, "__dict__", {}).values()):
            yield from _tensors_in(value, depth - 1, seen)


def work_buffer_bytes(models: list[nn.Module]) -> int:
    """Bytes of the shared workspace, sparse attention's top-k index buffer and CUTLASS MLA's workspace."""
    topk_buffers = (getattr(module, "topk_indices_buffer", None) for model in models for module in model.modules())
    buffers = [*current_workspace_manager()._current_workspaces, *topk_buffers]
    # Importing this backend allocates its workspace, and vLLM imports every candidate backend.
    if cutlass := sys.modules.get("vllm.v1.attention.backends.mla.cutlass_mla"):
        buffers.append(cutlass.g_sm100_workspace.get_buf())
    return sum(contents.size for contents in {storage_state(buffer) for buffer in buffers if buffer is not None})


def exclude_disabled_modules(model: nn.Module) -> None:
    """Stops counting the memory of disabled modules, such as a vision tower, which vLLM leaves on the meta device."""
    for part in (vars(module)["module"] for module in model.modules() if isinstance(module, StageMissingLayer)):
        for tensor in (*part.parameters(), *part.buffers()) if part is not None else ():
            uncounted(tensor)


def source_files(model: nn.Module, layer_name: str) -> list[str]:
    """Returns the source files that define a layer and each of its parent modules."""
    parts = layer_name.split(".")
    modules = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    return [file for module in modules if (file := getattr(sys.modules.get(type(module).__module__), "__file__", None))]


def backends(models: list[nn.Module]) -> dict[str, list[str]]:
    chosen: dict[str, set[str]] = {"experts": set(), "linear": set(), "attention": set()}
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, RoutedExperts):
            chosen["experts"].add(experts_backend(module.quant_method))
        elif isinstance(module, LinearBase) and is_quantized(module):
            chosen["linear"].add(linear_backend(getattr(module, "scheme", module.quant_method)))
        elif isinstance(module, LinearBase):
            chosen["linear"].add("unquantized")
        elif hasattr(getattr(module, "attn_backend", None), "get_name"):
            chosen["attention"].add(module.attn_backend.get_name())
    return {role: sorted(names) for role, names in chosen.items()}


def experts_backend(method: Any) -> str:
    named = (value for name, value in vars(method).items() if name.endswith("backend") and isinstance(value, Enum))
    return next((backend.name for backend in named), type(method).__name__)


def linear_backend(method: Any) -> str:
    kernels = (type(value).__name__ for value in vars(method).values())
    return next((name for name in kernels if name.endswith("Kernel")), type(method).__name__)
