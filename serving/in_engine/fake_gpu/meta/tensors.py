"""Fake device memory. Tensors that vLLM puts on a GPU go to torch's meta device, with shapes but no data."""

import math
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.fx.experimental._config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from serving.in_engine.fake_gpu.meta import constant, index_tables, kernels, simulated_values
from serving.in_engine.fake_gpu.meta.contents import (
    CheckpointTensor,
    StorageState,
    result_value,
    storage_state,
    uncounted,
    with_simulated_shape,
)

META = torch.device("meta")

_SCALAR_READS: dict[str, Callable[[Any], Any]] = {"__bool__": bool, "__float__": float, "__int__": int}
_DATA_READS = frozenset({*_SCALAR_READS, "equal", "numpy", "tolist"})
_DEVICE_PROPERTIES = (torch._C.TensorBase.device, torch._C.TensorBase.is_meta, torch._C.TensorBase.is_cuda)
_SHAPED_BY_DATA = ("index", "nonzero", "masked_select")
_MIN_LAZY_BYTES = 16 << 20
_aten = torch.ops.aten


class ShapeMismatchError(RuntimeError):
    """A copy that torch would reject on a real device."""


@dataclass
class TensorObserver:
    """`on_copy` is called for each copy to the device. `last_guess` is the frame id and line of the last guess."""

    on_copy: Callable[[torch.Tensor, torch.Tensor], None] = field(default_factory=lambda: constant(None))
    last_guess: tuple[int, int] | None = None


observer = TensorObserver()


def checkpoint_tensor(stored: CheckpointTensor) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=META)
    tensor.untyped_storage().contents = StorageState(source=stored, is_source=True)
    return tensor


@contextmanager
def meta_tensors() -> Iterator[None]:
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    torch._dynamo.config.disable = True
    with _DeviceRedirectMode(), _TrackingMode():
        yield


def _is_gpu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _is_explicit_meta(name: str, args: Any, kwargs: Any) -> bool:
    """Whether vLLM itself asked for the meta device. Such placeholders take no memory on a real GPU either."""
    device = args[1] if name == "to" and len(args) == 2 else kwargs.get("device") if name == "empty" else None
    return isinstance(device, str) and device == "meta"


def _lazy_zeros(shape: list[int], dtype: torch.dtype | None) -> torch.Tensor | None:
    """A large host tensor of zeros that takes no memory until it is written, or None for a small one.

    vLLM's model runner has host buffers of max_num_seqs by max_model_len tokens, which a dry load never fills.
    """
    dtype = dtype or torch.get_default_dtype()
    if (size := math.prod(shape) * dtype.itemsize) < _MIN_LAZY_BYTES:
        return None
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def _read(tensor: torch.Tensor) -> Any:
    contents = storage_state(tensor)
    _record_read(contents)
    if contents.guessed:
        _record_guess()
    if tensor.dtype is torch.bool:
        return bool(contents.value)
    return float(contents.value) if tensor.is_floating_point() else int(contents.value)


def _record_guess() -> None:
    simulated_values.record()
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    observer.last_guess = (id(frame), frame.f_lineno) if frame else None


def _record_read(contents: StorageState, up_to: int | None = None) -> None:
    if contents.source and contents.is_source:
        stored = contents.source
        stored.read_up_to = max(stored.read_up_to, math.prod(stored.shape) if up_to is None else up_to)


def _record_write(tensor: torch.Tensor) -> None:
    region = (tensor.storage_offset() * tensor.element_size(), tuple(tensor.shape))
    storage_state(tensor).writes[region] = tensor.numel() * tensor.element_size()


class _DeviceRedirectMode(TorchFunctionMode):
    """Redirects CUDA to the meta device and simulates data reads, before they reach torch's dispatcher."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        queries_device = (
            function.__self__ in _DEVICE_PROPERTIES if name == "__get__" else name in ("data_ptr", "get_device")
        )
        if queries_device and args[0].is_meta:
            simulated_values.record()
        if name == "__get__":
            return (function.__self__ is torch._C.TensorBase.is_cuda and args[0].is_meta) or function(*args)
        if _is_gpu(kwargs.get("device")) or type(kwargs.get("device")) is int:
            kwargs["device"] = META
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if _is_explicit_meta(name, args, kwargs):
            with torch._C._DisableTorchDispatch():
                return uncounted(torch.empty_like(args[0], device=META) if name == "to" else function(*args, **kwargs))
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META and not torch.is_tensor(args[0]):
            return function(*args, **kwargs | {"device": "cpu"}).to(META)
        if name == "to":
            args = tuple(META if _is_gpu(argument) else argument for argument in args)
        elif name == "cuda":
            return args[0].to(META)
        elif name == "pin_memory":
            return args[0]
        has_no_data = args and isinstance(args[0], torch.Tensor) and args[0].is_meta
        simulated = self._simulate_read(name, args) if has_no_data else None
        return function(*args, **kwargs) if simulated is None else simulated

    @staticmethod
    def _simulate_read(name: str, args: Any) -> Any:
        tensor = args[0]
        if name in _DATA_READS and index_tables.have_data([a for a in args if torch.is_tensor(a)]):
            with torch._C._DisableTorchDispatch():
                return index_tables.on_tables(getattr(torch.Tensor, name), args, {})
        if name in _SCALAR_READS and tensor.numel() == 1:
            return _SCALAR_READS[name](_read(tensor))
        if name in ("equal", "allclose"):
            return _read(tensor) == _read(args[1])
        if name == "unique":
            return with_simulated_shape(tensor.new_full((1,), _read(tensor)))
        if name in ("tolist", "numpy"):
            return getattr(torch.full(tensor.shape, _read(tensor), dtype=tensor.dtype, device="cpu"), name)()
        return None


class _TrackingMode(TorchDispatchMode):
    """Tracks each tensor's value, its source tensor and the regions that have been written."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        tensors = [t for a in args for t in (a if isinstance(a, list | tuple) else [a]) if isinstance(t, torch.Tensor)]
        if kwargs.get("device") != META and not any(tensor.is_meta for tensor in tensors):
            if operator is _aten.zeros.default and (zeros := _lazy_zeros(args[0], kwargs.get("dtype"))) is not None:
                return zeros
            return kernels.call(operator, args, kwargs)
        to_host = operator is _aten._to_copy.default and kwargs.get("device", META).type == "cpu"
        if to_host or operator is _aten._local_scalar_dense.default:
            if index_tables.have_data(tensors):
                return index_tables.on_tables(operator, args, kwargs)
            if not to_host:
                return _read(args[0])
            # There is no data to copy to the host, so the result is a meta tensor that takes no device memory.
            kwargs["device"] = META
        if operator is _aten.copy_.default:
            result = self._copy(*args[:2])
        else:
            result = self._shape_of_result(operator, args, kwargs, tensors)
            self._propagate(operator, args, kwargs, tensors, result)
        if isinstance(result, torch.Tensor) and result.is_meta:
            index_tables.keep_data(operator, args, kwargs, tensors, result)
        return uncounted(result) if to_host else result

    @staticmethod
    def _shape_of_result(operator: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if operator._opname in _SHAPED_BY_DATA and index_tables.have_data(tensors):
            return index_tables.on_tables(operator, args, kwargs).to(META)
        if operator is _aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype is torch.bool:
            # How many elements a mask selects is not known.
            return with_simulated_shape(args[0].new_empty(1, *args[0].shape[args[1][0].dim() :]))
        return kernels.call(operator, args, kwargs)

    @staticmethod
    def _propagate(operator: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], result: Any) -> None:
        inputs = [storage_state(tensor) for tensor in tensors]
        value, guessed = result_value(operator, args, kwargs, inputs)
        reads_data = not operator._opname.endswith("_like") and not operator._opname.startswith("new_")
        source = next((contents.source for contents in inputs if contents.source and reads_data), None)
        # For a tensor that only one rank applies, such as a bias, loaders give the others zeros_like(tensor).
        for contents in inputs if reads_data or operator._opname == "zeros_like" else ():
            _record_read(contents)
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, torch.Tensor) and output.is_meta:
                contents = storage_state(output)
                # Filling part of a storage, such as its padding, says nothing about the rest.
                is_part = output.numel() * output.element_size() < output.untyped_storage().nbytes()
                is_mixed = is_part and (contents.guessed or contents.value != value)
                contents.value, contents.guessed = value, guessed or is_mixed
                contents.source = contents.source or source
                contents.simulated_shape |= operator._opname == "nonzero" or any(i.simulated_shape for i in inputs)
                if tensors and output is tensors[0]:
                    _record_write(output)

    @staticmethod
    def _copy(target: torch.Tensor, origin: Any) -> torch.Tensor:
        if not isinstance(origin, torch.Tensor):
            origin = torch.tensor(origin, device="cpu")
        trailing = zip(reversed(origin.shape), reversed(target.shape), strict=False)
        if origin.dim() > target.dim() or any(size not in (1, target_size) for size, target_size in trailing):
            raise ShapeMismatchError(f"cannot copy a tensor of shape {list(origin.shape)} into {list(target.shape)}")
        copied = storage_state(origin)
        if origin.numel():
            last = sum((size - 1) * stride for size, stride in zip(origin.shape, origin.stride(), strict=True))
            same_units = copied.source is not None and origin.element_size() == copied.source.dtype.itemsize
            _record_read(copied, origin.storage_offset() + last + 1 if same_units else None)
        if target.is_meta and target.numel():
            written = storage_state(target)
            written.value, written.guessed, written.source = copied.value, copied.guessed, copied.source
            _record_write(target)
        observer.on_copy(target, origin)
        return target
