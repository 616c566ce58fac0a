"""Finds what vLLM accepts in silence: parameters left unwritten, and tensors converted or read only in part."""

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
from serving.in_engine.dry_load.weights.header_loader import Feed
from serving.in_engine.fake_gpu.meta.contents import Contents, Stored, contents_of
from serving.messages.dry_load import Kind, Problem, Severity

# Checkpoints may leave these out: attention's scales default to 1, and the rest is worked out after the load.
_OPTIONAL = re.compile(r"(^|_)([qkv]|prob)_(scale|zero_point)$|g_idx|_shape$")
_INPUT_SCALE = re.compile(r"input_(global_)?scale$")


@dataclass
class Slot:
    """A parameter, as it was before the load."""

    layer_name: str
    module: nn.Module
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    prefilled: bool = False

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.key}".lstrip(".")


def spell(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


class Audit:
    """One model's load on one rank."""

    def __init__(self, model: nn.Module, *, first_shard: bool, last_shard: bool) -> None:
        self.model = model
        self.feed = Feed(model)
        self._problems: list[tuple[weakref.ref[nn.Module], Problem]] = []
        self._first_shard, self._last_shard = first_shard, last_shard
        self._targets: dict[Stored, Slot] = {}
        self._slots: dict[int, Slot] = {}
        for name, module in model.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                contents_of(parameter).writes.clear()
                slot = Slot(
                    name, module, key, tuple(parameter.shape), parameter.dtype, not contents_of(parameter).guessed
                )
                self._slots.setdefault(id(contents_of(parameter)), slot)

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        return self._slots.get(id(contents_of(tensor))) if tensor.is_meta else None

    def on_copy(self, target: torch.Tensor, origin: torch.Tensor) -> None:
        stored, slot = contents_of(origin).source, self.slot_of(target)
        if not stored or not slot or stored in self._targets:
            return
        self._targets[stored] = slot
        if _loses_meaning(origin.dtype, target.dtype, slot.key):
            self._report(slot, "dtype", f"{self.mismatch(stored, slot)} vLLM would convert it without a word.", stored)

    @staticmethod
    def mismatch(stored: Stored, slot: Slot) -> str:
        wanted = spell(slot.dtype, slot.shape)
        return (
            f"{stored.name} is {spell(stored.dtype, stored.shape)}, but {slot.name} was built as {wanted} on each GPU."
        )

    def finish(self, claimed: set[str] | None) -> None:
        """`claimed` is what the model says that it loaded."""
        for slot in self._slots.values():
            parameter = getattr(slot.module, slot.key, None)
            if parameter is not None and parameter.numel() and self._must_be_loaded(slot):
                self._check_written(slot, parameter, slot.name in (claimed or ()))
        for stored, slot in self._targets.items() if self._last_shard else ():
            if isinstance(slot.module, LinearBase | RoutedExperts) and 0 < stored.read_up_to < math.prod(stored.shape):
                self._report(slot, "shape", f"{self.mismatch(stored, slot)} vLLM would drop the rest of it.", stored)

    def _must_be_loaded(self, slot: Slot) -> bool:
        method = getattr(slot.module, "scheme", None) or getattr(slot.module, "quant_method", None)
        if slot.module in self.feed.twins or _OPTIONAL.search(slot.key) or getattr(method, "uses_meta_device", False):
            return False
        if isinstance(slot.module, RoutedExperts) and slot.key in ("w13_bias", "w2_bias"):
            return bool(slot.module.moe_config.has_bias)
        weights_only = getattr(method, "use_a16", False) or "A16" in type(method).__name__
        weights_only |= getattr(method, "akey", True) is None  # ModelOpt's scheme for the activations
        return not (weights_only and _INPUT_SCALE.search(slot.key))

    def _check_written(self, slot: Slot, parameter: torch.Tensor, claimed: bool) -> None:
        contents = contents_of(parameter)
        size, written = parameter.numel() * parameter.element_size(), sum(contents.writes.values())
        if written >= size or (contents.source and not contents.writes) or _is_padded(slot, contents):
            return
        unpadded = _unpadded_share(slot.module)
        if unpadded < 1 and not self._first_shard and parameter.dim() > 2:
            return  # the last ranks may hold nothing but padding
        if not written and claimed:
            if contents.guessed:
                self._report(slot, "not-simulated", f"no write to {slot.name} was seen", severity="unknown")
        elif not written:
            self._report(slot, "not-loaded", f"{slot.name} is never loaded: the checkpoint has no tensor for it.")
        elif short := _short_experts(slot.module, parameter, contents):
            listed = ", ".join(map(str, short[:8])) + (", ..." if len(short) > 8 else "")
            self._report(slot, "not-loaded", f"{slot.name} is only partly loaded: it lacks expert {listed}.")
        elif written / size < 0.999 * unpadded:
            self._report(slot, "not-loaded", f"{slot.name} is only partly loaded: {written / size:.0%} of it.")

    def _report(
        self, slot: Slot, kind: Kind, message: str, stored: Stored | None = None, severity: Severity = "fault"
    ) -> None:
        problem = Problem(
            kind=kind,
            severity=severity,
            message=message,
            subject=slot.name,
            tensor=stored.name if stored else None,
            layer=describe(slot.layer_name, slot.module),
            files=source_files(self.model, slot.layer_name),
        )
        self._problems.append((weakref.ref(slot.module), problem))

    def standing_problems(self) -> list[Problem]:
        """Leaves out the layers that a draft has since swapped for the target's."""
        modules = set(self.model.modules())
        return [problem for module, problem in self._problems if module() in modules]

    def release(self) -> None:
        """Let go of the layers, so that one that is dropped gives its memory back."""
        self._slots.clear()
        self._targets.clear()

    def used(self) -> Iterator[tuple[str, bool]]:
        """Each tensor that was fed, and whether this model took anything from it."""
        kept = {contents_of(tensor).source for tensor in (*self.model.parameters(), *self.model.buffers())}
        return ((s.name, s.read_up_to > 0 or s in kept or not math.prod(s.shape)) for s in self.feed.fed)


def _loses_meaning(stored: torch.dtype, built: torch.dtype, key: str) -> bool:
    """Between plain floats, or between wide integers, a conversion keeps the value. Quantized bits it does not."""
    if stored == built or "weight" not in key or _OPTIONAL.search(key):
        return False
    if {stored, built} == {torch.int8, torch.uint8}:
        return False  # every bit stays, and exporters pack into either
    if "scale" in key and built.is_floating_point and built.itemsize > 1 and stored.is_floating_point:
        return False
    return bool(stored.is_floating_point != built.is_floating_point or min(stored.itemsize, built.itemsize) == 1)


def _is_padded(slot: Slot, contents: Contents) -> bool:
    """Built with a filler, and given one tensor at its start. In a fused layer, that would be one part of several."""
    is_fused = isinstance(slot.module, LinearBase | RoutedExperts)
    return slot.prefilled and not is_fused and [offset for offset, _ in contents.writes] == [0]


def _unpadded_share(module: Any) -> float:
    if not isinstance(module, RoutedExperts):
        return 1
    sizes = module.moe_config
    width = sizes.intermediate_size_per_partition_unpadded / sizes.intermediate_size_per_partition
    return float(width * sizes.hidden_dim_unpadded / sizes.hidden_dim)


def _short_experts(module: Any, parameter: torch.Tensor, contents: Contents) -> list[int]:
    """The experts that got less than the others, by their numbers in the checkpoint."""
    if not isinstance(module, RoutedExperts):
        return []
    each = parameter[0].numel() * parameter.element_size()
    written: Counter[int] = Counter()
    for (offset, _), size in contents.writes.items():
        if size > each:
            return []
        written[offset // each] += size
    short = [index for index in range(len(parameter)) if written[index] < max(written.values())]
    is_local = len(parameter) == module.local_num_experts < module.global_num_experts
    return [index + module.moe_config.ep_rank * len(parameter) for index in short] if is_local else short
