"""Detects load errors that vLLM ignores: unwritten parameters, and tensors that are cast or only partly read."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from serving.in_engine.dry_load.layers import describe, source_files
from serving.in_engine.dry_load.weights.header_loader import HeaderLoader
from serving.in_engine.fake_gpu.meta.contents import CheckpointTensor, StorageState, storage_state
from serving.messages.dry_load import Kind, Problem, Severity

# Checkpoints may omit these. Attention scales default to 1, and the others are computed after the load.
_OPTIONAL = re.compile(r"(^|_)([qkv]|prob)_(scale|zero_point)$|g_idx|_shape$")
_INPUT_SCALE = re.compile(r"input_(global_)?scale$")


@dataclass
class ParameterInfo:
    """A parameter as it was before the load."""

    layer_name: str
    module: nn.Module
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    prefilled: bool = False

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.key}".lstrip(".")


def format_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


class LoadAudit:
    """Tracks the load of one model on one rank."""

    def __init__(self, model: nn.Module, *, first_shard: bool, last_shard: bool) -> None:
        self.model = model
        self.header_loader = HeaderLoader(model)
        self._problems: list[tuple[weakref.ref[nn.Module], Problem]] = []
        self._first_shard, self._last_shard = first_shard, last_shard
        self._targets: dict[CheckpointTensor, ParameterInfo] = {}
        self._parameters: dict[int, ParameterInfo] = {}
        for name, module in model.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                storage_state(parameter).writes.clear()
                info = ParameterInfo(
                    name, module, key, tuple(parameter.shape), parameter.dtype, not storage_state(parameter).guessed
                )
                self._parameters.setdefault(id(storage_state(parameter)), info)

    def parameter_info_of(self, tensor: torch.Tensor) -> ParameterInfo | None:
        return self._parameters.get(id(storage_state(tensor))) if tensor.is_meta else None

    def on_copy(self, target: torch.Tensor, origin: torch.Tensor) -> None:
        stored, info = storage_state(origin).source, self.parameter_info_of(target)
        if not stored or not info or stored in self._targets:
            return
        self._targets[stored] = info
        if _is_corrupting_cast(origin.dtype, target.dtype, info.key):
            self._report(info, "dtype", f"{self.mismatch(stored, info)} vLLM would silently cast it.", stored)

    @staticmethod
    def mismatch(stored: CheckpointTensor, info: ParameterInfo) -> str:
        found, wanted = format_tensor(stored.dtype, stored.shape), format_tensor(info.dtype, info.shape)
        return f"{stored.name} is {found}, but {info.name} was built as {wanted} on each GPU."

    def finish(self, claimed: set[str] | None) -> None:
        """Checks every parameter after the load. `claimed` holds the names that `load_weights` returned."""
        for info in self._parameters.values():
            parameter = getattr(info.module, info.key, None)
            if parameter is not None and parameter.numel() and self._must_be_loaded(info):
                self._check_written(info, parameter, info.name in (claimed or ()))
        for stored, info in self._targets.items() if self._last_shard else ():
            if isinstance(info.module, LinearBase | RoutedExperts) and 0 < stored.read_up_to < math.prod(stored.shape):
                self._report(info, "shape", f"{self.mismatch(stored, info)} vLLM would drop the rest of it.", stored)

    def _must_be_loaded(self, info: ParameterInfo) -> bool:
        method = getattr(info.module, "scheme", None) or getattr(info.module, "quant_method", None)
        if (
            info.module in self.header_loader.duplicates
            or _OPTIONAL.search(info.key)
            or getattr(method, "uses_meta_device", False)
        ):
            return False
        if isinstance(info.module, RoutedExperts) and info.key in ("w13_bias", "w2_bias"):
            return bool(info.module.moe_config.has_bias)
        weights_only = getattr(method, "use_a16", False) or "A16" in type(method).__name__
        weights_only |= getattr(method, "akey", True) is None  # ModelOpt's scheme for the activations
        return not (weights_only and _INPUT_SCALE.search(info.key))

    def _check_written(self, info: ParameterInfo, parameter: torch.Tensor, claimed: bool) -> None:
        contents = storage_state(parameter)
        size, written = parameter.numel() * parameter.element_size(), sum(contents.writes.values())
        if written >= size or (contents.source and not contents.writes) or _is_padded(info, contents):
            return
        unpadded = _unpadded_fraction(info.module)
        if unpadded < 1 and not self._first_shard and parameter.dim() > 2:
            return  # the last ranks may hold nothing but padding
        if not written and claimed:
            if contents.guessed:
                self._report(info, "not-simulated", f"no write to {info.name} was seen", severity="unknown")
        elif not written:
            self._report(info, "not-loaded", f"{info.name} is never loaded: the checkpoint has no tensor for it.")
        elif incomplete := _incomplete_experts(info.module, parameter, contents):
            listed = ", ".join(map(str, incomplete[:8])) + (", ..." if len(incomplete) > 8 else "")
            self._report(info, "not-loaded", f"{info.name} is only partly loaded: it lacks expert {listed}.")
        elif written / size < 0.999 * unpadded:
            self._report(info, "not-loaded", f"{info.name} is only partly loaded: {written / size:.0%} of it.")

    def _report(
        self,
        info: ParameterInfo,
        kind: Kind,
        message: str,
        stored: CheckpointTensor | None = None,
        severity: Severity = "fault",
    ) -> None:
        problem = Problem(
            kind=kind,
            severity=severity,
            message=message,
            subject=info.name,
            tensor=stored.name if stored else None,
            layer=describe(info.layer_name, info.module),
            files=source_files(self.model, info.layer_name),
        )
        self._problems.append((weakref.ref(info.module), problem))

    def current_problems(self) -> list[Problem]:
        """Returns the problems, except in layers that a draft has since replaced with the target's."""
        modules = set(self.model.modules())
        return [problem for module, problem in self._problems if module() in modules]

    def release(self) -> None:
        """Drops references to the layers, so that a discarded layer frees its memory."""
        self._parameters.clear()
        self._targets.clear()

    def used(self) -> Iterator[tuple[str, bool]]:
        """Yields the name of each tensor passed to the model, and whether the model read any of it."""
        kept = {storage_state(tensor).source for tensor in (*self.model.parameters(), *self.model.buffers())}
        return ((s.name, s.read_up_to > 0 or s in kept or not math.prod(s.shape)) for s in self.header_loader.yielded)


def _is_corrupting_cast(stored: torch.dtype, built: torch.dtype, key: str) -> bool:
    """Whether a cast corrupts the data. Casts between 16-bit or wider floats, or wide integers, are safe."""
    if stored == built or "weight" not in key or _OPTIONAL.search(key):
        return False
    if {stored, built} == {torch.int8, torch.uint8}:
        return False  # the bits are preserved, and exporters pack into either type
    if "scale" in key and built.is_floating_point and built.itemsize > 1 and stored.is_floating_point:
        return False
    return bool(stored.is_floating_point != built.is_floating_point or min(stored.itemsize, built.itemsize) == 1)


def _is_padded(info: ParameterInfo, contents: StorageState) -> bool:
    """Whether a prefilled parameter got one tensor at offset 0. In a fused layer that would be a partial load."""
    is_fused = isinstance(info.module, LinearBase | RoutedExperts)
    return info.prefilled and not is_fused and [offset for offset, _ in contents.writes] == [0]


def _unpadded_fraction(module: Any) -> float:
    if not isinstance(module, RoutedExperts):
        return 1
    sizes = module.moe_config
    width = sizes.intermediate_size_per_partition_unpadded / sizes.intermediate_size_per_partition
    return float(width * sizes.hidden_dim_unpadded / sizes.hidden_dim)


def _incomplete_experts(module: Any, parameter: torch.Tensor, contents: StorageState) -> list[int]:
    """Returns the global ids of the experts that received fewer bytes than the others."""
    if not isinstance(module, RoutedExperts):
        return []
    bytes_per_expert = parameter[0].numel() * parameter.element_size()
    written: Counter[int] = Counter()
    for (offset, _), size in contents.writes.items():
        if size > bytes_per_expert:
            return []
        written[offset // bytes_per_expert] += size
    incomplete = [index for index in range(len(parameter)) if written[index] < max(written.values())]
    is_local = len(parameter) == module.local_num_experts < module.global_num_experts
    return [index + module.moe_config.ep_rank * len(parameter) for index in incomplete] if is_local else incomplete
