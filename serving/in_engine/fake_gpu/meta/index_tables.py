"""Keeps real data for small integer tensors, because vLLM indexes with them, as in the expert map."""

from typing import Any

import torch

from serving.in_engine.fake_gpu.meta.contents import storage_state

_MAX_BYTES = 1 << 16
_DTYPES = (torch.bool, torch.int32, torch.int64)


def table_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a CPU view of the tensor's real data, or None if it has none."""
    if not tensor.is_meta:
        return tensor
    if (data := storage_state(tensor).data) is None:
        return None
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(data, tensor.storage_offset(), tensor.shape, tensor.stride())


def have_data(tensors: list[torch.Tensor]) -> bool:
    return all(not tensor.is_meta or storage_state(tensor).data is not None for tensor in tensors)


def on_tables(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on the CPU, on the real data of its arguments."""
    placement = {"device": torch.device("cpu")} if "device" in kwargs else {}
    return operator(*map(_with_data, args), **{key: _with_data(value) for key, value in kwargs.items()} | placement)


def _with_data(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_with_data, argument))
    return table_of(argument) if isinstance(argument, torch.Tensor) else argument


def keep_data(
    operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], result: torch.Tensor
) -> None:
    """Replays on the CPU an operator that created or changed an index table."""
    contents, size = storage_state(result), result.untyped_storage().nbytes()
    is_table = result.dtype in _DTYPES and size <= _MAX_BYTES and operator.namespace == "aten"
    if not is_table or "empty" in operator._opname or not have_data(tensors):
        contents.data = None
        return
    values = on_tables(operator, args, kwargs)
    if contents.data is None and isinstance(values, torch.Tensor):
        contents.data = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
        table = table_of(result)
        assert table is not None
        table.copy_(values)
