"""What is known about a tensor that has no data: one value for all its elements, and where it came from."""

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

    def take(self, size: int) -> int:
        # While it loads, vLLM tells the allocator not to split blocks of 20 MiB or more.
        step = 2 * _MIB if size >= 20 * _MIB else 512
        size = math.ceil(size / step) * step
        self.allocated += size
        return size


allocator = Allocator()


@dataclass(eq=False)
class Stored:
    """A tensor of the checkpoint, and how far into it the loader has read."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read_up_to: int = 0


@dataclass(eq=False)
class Contents:
    """Lives and dies with a storage.

    `writes` maps each region that was written, by offset and shape, to its bytes. `data` is set for an index table.
    """

    size: int = 0
    value: float = 1
    guessed: bool = True
    source: Stored | None = None
    is_source: bool = False
    data: torch.UntypedStorage | None = None
    writes: dict[tuple[int, tuple[int, ...]], int] = field(default_factory=dict)
    made_up_shape: bool = False

    def __del__(self) -> None:
        allocator.allocated -= self.size


def contents_of(tensor: torch.Tensor) -> Contents:
    if not tensor.is_meta:
        uniform = tensor.numel() == 1
        return Contents(value=tensor.item() if uniform else 1, guessed=not uniform)
    storage = tensor.untyped_storage()
    if not hasattr(storage, "contents"):
        storage.contents = Contents(size=allocator.take(storage.nbytes()))
    contents: Contents = storage.contents
    return contents


def uncounted(tensor: torch.Tensor) -> torch.Tensor:
    """For a tensor that would not be in a real GPU's memory."""
    contents = contents_of(tensor)
    allocator.allocated -= contents.size
    contents.size = 0
    return tensor


def with_made_up_shape(tensor: torch.Tensor) -> torch.Tensor:
    """For a result whose shape a stand-in chose, so that no error about that shape is blamed on the deployment."""
    contents_of(tensor).made_up_shape = True
    return tensor


def result_value(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Contents]
) -> tuple[float, bool]:
    """The value of an operator's result, and whether it is a guess.

    This is what lets vLLM's own checks work: a scale that starts as NaN stays NaN until something is copied into it.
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
    return torch.tensor(contents_of(argument).value, dtype=dtype, device="cpu")
