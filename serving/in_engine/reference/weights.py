"""Reads a checkpoint's tensors one at a time, by the names that Transformers' model gives them."""

import bisect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.formats import Matrix, dequantize

_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Weights:
    def __init__(
        self, shards: list[Path], rename: Callable[[str], str], device: str, weight_only: tuple[str, ...] = ()
    ) -> None:
        """Tensors whose stored names start with one of `weight_only` are read without their input scales."""
        self._device, self._weight_only = device, weight_only
        self._open: dict[Path, Any] = {}
        self._shard_of = {stored: shard for shard in shards for stored in self._file(shard).keys()}  # noqa: SIM118
        self._sorted = sorted(self._shard_of)
        self._stored_as = {rename(stored.replace(".weight_packed", ".weight")): stored for stored in self._sorted}
        self.unmap()

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def has_nvfp4(self) -> bool:
        return any(stored.endswith(("weight_scale_2", "weight_global_scale")) for stored in self._sorted)

    def unmap(self) -> None:
        """Unmap the shards, whose pages would otherwise accumulate in this process's resident memory."""
        self._open.clear()

    def matrix(self, name: str) -> Matrix:
        return dequantize(name, {part: tensor.to(self._device) for part, tensor in self._parts(name).items()})

    def expert(self, stack: str, number: int, *, inputs_first: bool) -> list[Matrix]:
        """Return one expert's slice of a stacked parameter: one matrix, or the gate's and then the up projection's."""
        if stack not in self:
            experts, _, projection = stack.rpartition(".")
            names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            if f"{experts}.{number}.w2.weight" in self:
                names = [_MIXTRAL_NAMES[name] for name in names]
            return [self.matrix(f"{experts}.{number}.{name}.weight") for name in names]
        parts = {}
        for part, stacked in self._parts(stack).items():
            tensor = stacked[number] if stacked.numel() > 1 else stacked
            if inputs_first and tensor.ndim > 2:
                # ModelOpt computes the scales on the transposed weight, and applies them to other blocks.
                raise CheckpointError(f"{stack} has ModelOpt's FP8 block scales, which do not match its blocks.")
            parts[part] = (tensor.T.contiguous() if inputs_first and tensor.ndim == 2 else tensor).to(self._device)
        return [dequantize(stack, parts)]

    def _parts(self, name: str) -> dict[str, torch.Tensor]:
        if name not in self:
            raise CheckpointError(f"The checkpoint has no tensor for {name}.")
        stored = self._stored_as[name]
        parts = {"weight": self._read(stored)}
        if parts["weight"].is_floating_point() and parts["weight"].element_size() > 1:
            return parts
        module, _, last = stored.rpartition(".")
        # A stacked parameter's scales are named with a suffix on its own name.
        prefix = f"{module}." if last in ("weight", "weight_packed") else f"{stored}_"
        siblings = self._sorted[bisect.bisect(self._sorted, prefix) : bisect.bisect(self._sorted, f"{prefix}~")]
        if stored.startswith(self._weight_only):
            siblings = [other for other in siblings if not other.endswith("input_scale")]
        return parts | {other.removeprefix(prefix): self._read(other) for other in siblings if other != stored}

    def _read(self, stored: str) -> torch.Tensor:
        return self._file(self._shard_of[stored]).get_tensor(stored)

    def _file(self, shard: Path) -> Any:
        if shard not in self._open:
            try:
                self._open[shard] = safe_open(shard, "pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{shard} cannot be read: {error}.") from None
        return self._open[shard]
