"""Loads each adapter in `--lora-modules` from its header, as the server does before it starts listening."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import safetensors
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase

from serving.in_engine.dry_load.errors.classification import explain
from serving.in_engine.dry_load.weights.header_loader import open_header, tensors_in_shard
from serving.in_engine.fake_gpu.meta.contents import storage_state
from serving.in_engine.fake_gpu.meta.tensors import observer
from serving.messages.dry_load import Problem


def check_adapters(worker: Any, config: Any, adapters: list[Any]) -> Iterator[Problem]:
    safetensors.safe_open = open_header
    for number, adapter in enumerate(adapters, 1):
        for problem in _problems(worker, config, adapter, number):
            problem.message = f"The adapter '{adapter.name}': {problem.message}"
            yield problem


def _problems(worker: Any, config: Any, adapter: Any, number: int) -> Iterator[Problem]:
    if not config.lora_config:
        yield Problem(kind="adapter", message="LoRA is off, so vLLM cannot load it.", subject="--enable-lora")
        return
    copied = set()
    observer.on_copy = lambda _, origin: copied.add(getattr(storage_state(origin).source, "name", None))
    layout = {"is_3d_lora_weight": True} if getattr(adapter, "is_3d_lora_weight", False) else {}
    try:
        worker.add_lora(LoRARequest(adapter.name, number, adapter.path, **layout))
    except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
        problem = explain(error, kind="adapter")
        rank = _lora_rank(adapter.path)
        if problem.severity == "fault" and config.lora_config.max_lora_rank < rank <= max(get_args(MaxLoRARanks)):
            problem.subject = "--max-lora-rank"
            problem.suggestion = str(min(allowed for allowed in get_args(MaxLoRARanks) if allowed >= rank))
        yield problem
        return
    if mismatch := next(_shape_mismatches(worker.model_runner.lora_manager._adapter_manager, number), None):
        yield Problem(kind="adapter", message=f"{mismatch} vLLM would silently pad it. It is for another model.")
    elif config.parallel_config.pipeline_parallel_size == 1:
        # With pipeline parallelism, unused tensors may belong to another stage.
        names = [stored.name for stored in tensors_in_shard(str(Path(adapter.path, "adapter_model.safetensors")))]
        unused = [name for name in names if name not in copied and ".lora_" in name and ".experts." not in name]
        if unused and not copied & set(names):
            message = f"none of its tensors, such as {unused[0]}, matches a layer. vLLM would answer as the base model."
            yield Problem(kind="adapter", message=message, tensor=unused[0])
        elif unused:
            message = f"vLLM silently skips {len(unused)} of its {len(names)} tensors, such as {unused[0]}."
            yield Problem(kind="adapter", severity="warning", message=message, tensor=unused[0])


def _lora_rank(folder: str) -> int:
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    patterns = settings.get("rank_pattern")
    ranks = [settings.get("r"), *(patterns.values() if isinstance(patterns, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


def _shape_mismatches(manager: Any, number: int) -> Iterator[str]:
    """Yields shape mismatches. vLLM copies LoRA matrices into a slice of its buffers, so it accepts narrow ones."""
    for name, module in manager.modules.items():
        layer, weights = getattr(module, "base_layer", None), manager.get_adapter(number).get_lora(name)
        if not weights or not isinstance(layer, LinearBase):
            continue
        for matrix in weights.lora_a if weights.is_packed else [weights.lora_a]:
            if matrix is not None and matrix.shape[-1] != layer.input_size:
                yield f"it has {matrix.shape[-1]} inputs for {name}, which has {layer.input_size}."
        if not weights.is_packed and not hasattr(layer, "output_sizes") and len(weights.lora_b) != layer.output_size:
            yield f"it has {len(weights.lora_b)} outputs for {name}, which has {layer.output_size}."
