"""Loads a model from safetensors headers, with meta tensors in place of the data.

A large MoE model has about 250,000 tensors, nearly all in identical expert layers. One layer of each identical group is
loaded and post-processed in full. The duplicates get only their first expert, and are charged the same memory.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import _natural_sort_key

from serving.in_engine.dry_load.layers import expert_bytes
from serving.in_engine.fake_gpu.meta import NotSimulatedError
from serving.in_engine.fake_gpu.meta.contents import CheckpointTensor, allocator
from serving.in_engine.fake_gpu.meta.tensors import checkpoint_tensor

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_IN_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")

Entry = tuple[str, str, tuple[int, ...]]


@cache
def _header(path: str) -> list[Entry]:
    with Path(path).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return [(name, entry["dtype"], tuple(entry["shape"])) for name, entry in sorted(header.items())]


def _stored(name: str, dtype: str, shape: tuple[int, ...]) -> CheckpointTensor:
    if dtype not in _DTYPES:
        raise NotSimulatedError(f"{name} has the type {dtype}, which is not simulated")
    return CheckpointTensor(name, _DTYPES[dtype], shape)


def tensors_in_shard(path: str) -> list[CheckpointTensor]:
    return [_stored(*entry) for entry in _header(path)]


def open_header(path: str, *_: Any, **__: Any) -> AbstractContextManager[Any]:
    """Replaces `safetensors.safe_open`, which would map the whole file."""
    entries = {entry[0]: entry for entry in _header(path)}
    return nullcontext(
        SimpleNamespace(keys=lambda: list(entries), get_tensor=lambda name: checkpoint_tensor(_stored(*entries[name])))
    )


class HeaderLoader:
    """Replaces vLLM's weight iterators. `yielded` lists the tensors yielded so far, and `current` is the latest."""

    def __init__(self, model: nn.Module) -> None:
        self.yielded: list[CheckpointTensor] = []
        self.current: CheckpointTensor | None = None
        self.duplicates: set[nn.Module] = set()
        self._experts: dict[str, dict[str, nn.Module]] = defaultdict(dict)
        for name, module in model.named_modules():
            if isinstance(module, RoutedExperts) and (match := _IN_LAYER.match(name)):
                self._experts[match[2]][f"{match[1]}.{match[3]}"] = module

    def tensors(self, files: list[str], *_: Any, local_expert_ids: Any = None, **__: Any) -> Iterator[Any]:
        entries = [entry for path in sorted(files, key=_natural_sort_key) for entry in _header(path)]
        duplicate_layers = self.find_duplicate_layers(entries)
        for name, dtype, shape in entries:
            expert, match = _EXPERT.search(name), _IN_LAYER.match(name)
            in_duplicate = expert and match and expert[1] != "0" and match[2] in duplicate_layers
            if in_duplicate or should_skip_weight(name, local_expert_ids):
                continue
            self.current = _stored(name, dtype, shape)
            self.yielded.append(self.current)
            yield name, checkpoint_tensor(self.current)
        self.current = None

    def find_duplicate_layers(self, entries: list[Entry]) -> set[str]:
        """Returns the numbers of the layers whose experts are stored and built exactly like an earlier layer's."""
        signatures: dict[str, list[Any]] = defaultdict(list)
        for name, dtype, shape in entries:
            if ".experts." in name and (match := _IN_LAYER.match(name)):
                signatures[match[2]].append((match[1], match[3], dtype, shape))
        for number, modules in self._experts.items():
            for name, module in modules.items():
                if getattr(module.quant_method, "uses_meta_device", False):
                    return set()  # online quantization waits for all of a layer's tensors
                method = type(module.quant_method).__name__
                signatures[number] += [
                    (name, key, f"{method} {p.dtype}", p.shape) for key, p in module.named_parameters()
                ]
        groups: dict[frozenset[Any], list[str]] = defaultdict(list)
        for number in sorted(signatures, key=int):
            groups[frozenset(signatures[number])].append(number)
        for first, *others in groups.values():
            for name, module in self._experts[first].items():
                self._process_once(module, [self._experts[number][name] for number in others])
        return {number for _, *others in groups.values() for number in others}

    def _process_once(self, first: nn.Module, duplicates: list[nn.Module]) -> None:
        def process_for_all(process: Callable[[nn.Module], None], layer: nn.Module) -> None:
            before = expert_bytes(layer)
            process(layer)
            allocator.allocated += (expert_bytes(layer) - before) * len(duplicates)

        method = first.quant_method
        method.process_weights_after_loading = partial(process_for_all, method.process_weights_after_loading)
        for duplicate in duplicates:
            duplicate.quant_method.process_weights_after_loading = lambda _: None
        self.duplicates.update(duplicates)
