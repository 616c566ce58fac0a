"""Tracks what is known about a meta tensor: a single value for all its elements, and where that came from."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

_MIB = 1 << 20
_CONSTANTS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero_": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_VALUE_ARGUMENT = {"full": 1, "full_like": 1, "fill_": 1, "new_full": 2, "scalar_tensor": 0}


class Allocator:
    """Counts live device memory as torch's caching allocator would."""

    def __init__(self) -> None:
        self.allocated = 0

    def in_use(self, *_: object, **__: object) -> int:
        return self.allocated

    def allocate(self, size: int) -> int:
        # During the load, vLLM configures the allocator not to split blocks of 20 MiB or more.
        step = 2 * _MIB if size >= 20 * _MIB else 512
        size = math.ceil(size / step) * step
        self.allocated += size
        return size


allocator = Allocator()


@dataclass(eq=False)
class CheckpointTensor:
    """A checkpoint tensor. `read_up_to` is the number of leading elements that the loader has reached."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read_up_to: int = 0


@dataclass(eq=False)
class StorageState:
    """The state of one storage, with the same lifetime.

    `writes` maps the offset and shape of each written region to its bytes. `data` is set only for an index table.
    """

    size: int = 0
    value: float = 1
    guessed: bool = True
    source: CheckpointTensor | None = None
    is_source: bool = False
    data: torch.UntypedStorage | None = None
    writes: dict[tuple[int, tuple[int, ...]], int] = field(default_factory=dict)
    simulated_shape: bool = False

    def __del__(self) -> None:
        allocator.allocated -= self.size


def storage_state(tensor: torch.Tensor) -> StorageState:
    if not tensor.is_meta:
        uniform = tensor.numel() == 1
        return StorageState(value=tensor.item() if uniform else 1, guessed=not uniform)
    storage = tensor.untyped_storage()
    if not hasattr(storage, "contents"):
        storage.contents = StorageState(size=allocator.allocate(storage.nbytes()))
    contents: StorageState = storage.contents
    return contents


def uncounted(tensor: torch.Tensor) -> torch.Tensor:
    """Excludes a tensor from allocated memory, because it would not be on a real GPU."""
    contents = storage_state(tensor)
    allocator.allocated -= contents.size
    contents.size = 0
    return tensor


def with_simulated_shape(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a tensor's shape as simulated, so that an error about it is not blamed on the deployment."""
    storage_state(tensor).simulated_shape = True
    return tensor


def result_value(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[StorageState]
) -> tuple[float, bool]:
    """Returns the value of an operator's result, and whether it is a guess.

    vLLM's own checks depend on this: a scale initialized to NaN stays NaN until a tensor is copied into it.
    """
    name = operator._opname
    if name in _CONSTANTS:
        return _CONSTANTS[name], False
    if name in _VALUE_ARGUMENT:
        value = args[_VALUE_ARGUMENT[name]]
        return (inputs[-1].value, inputs[-1].guessed) if isinstance(value, torch.Tensor) else (value, False)
    if not inputs or "empty" in name:
        return 1, True
    first, guessed = inputs[0].value, any(contents.guessed for contents in inputs)
    if name in ("sum", "count_nonzero"):
        return (first if name == "sum" else bool(first)) * args[0].numel(), guessed or len(args) > 1
    if torch.Tag.pointwise in operator.tags:
        try:
            return operator(*map(_one_element, args), **{k: _one_element(v) for k, v in kwargs.items()}).item(), guessed
        except (RuntimeError, TypeError, AttributeError, ValueError, OverflowError):
            return first, True
    return first, guessed or len(inputs) > 1


def _one_element(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    dtype = (
        torch.float64 if argument.is_floating_point() else torch.bool if argument.dtype is torch.bool else torch.int64
    )
    return torch.tensor(storage_state(argument).value, dtype=dtype, device="cpu")
