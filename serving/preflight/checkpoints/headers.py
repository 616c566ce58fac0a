"""Reads a safetensors header, and holds it to the rules that the safetensors library would."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec

from serving.preflight.report import FindingError

# The safetensors library refuses a longer header.
LARGEST_HEADER = 100_000_000
FETCH_AGAIN = "Download or export the file again."

_FIRST_READ = 8
_LONGEST_QUOTE = 200
_LARGEST_COUNT = 2**63 - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_COUNT)]
# No model has a tensor of more dimensions, and multiplying millions of them would take hours.
_Shape = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}

# Takes a file's name, an offset and a length. Returns those bytes and the size of the whole file.
ReadRange = Callable[[str, int, int], tuple[bytes, int]]


class Tensor(msgspec.Struct, gc=False):
    dtype: str
    shape: _Shape
    data_offsets: tuple[_Count, _Count]


class _Metadata(msgspec.Struct):
    texts: dict[str, str] | None = msgspec.field(default=None, name="__metadata__")


def read_header(name: str, read: ReadRange) -> tuple[bytes, dict[str, Tensor]]:
    """The file's bytes as far as the header's end, and the tensors that it lists."""
    start, size = read(name, 0, _FIRST_READ)
    if start == b"version ":
        raise FindingError(
            "shard", f"{name} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in its folder."
        )
    if len(start) < _FIRST_READ:
        raise _truncated(name, size, _FIRST_READ)
    length = int.from_bytes(start, "little")
    if length > LARGEST_HEADER:
        raise _corrupt(name, f"it is too large: it claims {length:,} bytes, and the limit is {LARGEST_HEADER:,}")
    if size < _FIRST_READ + length:
        raise _truncated(name, size, _FIRST_READ + length)
    text = read(name, _FIRST_READ, length)[0] if length else b""
    tensors = _parse(name, text)
    expected = _FIRST_READ + length + _data_size(name, tensors)
    if size < expected:
        raise _truncated(name, size, expected)
    if size > expected:
        raise _corrupt(name, f"the file has {size - expected:,} bytes that belong to no tensor")
    return start + text, tensors


def _parse(name: str, text: bytes) -> dict[str, Tensor]:
    try:
        entries = msgspec.json.decode(text.decode(), type=dict[str, msgspec.Raw])
        if entries.pop("__metadata__", None) is not None:
            msgspec.json.decode(text, type=_Metadata)
        return dict(zip(entries, map(msgspec.json.Decoder(Tensor).decode, entries.values()), strict=True))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _corrupt(name, str(error)) from None


def _data_size(name: str, tensors: dict[str, Tensor]) -> int:
    reached = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        start, end = tensor.data_offsets
        if tensor.dtype not in _BITS:
            raise _corrupt(name, f"'{tensor.dtype[:_LONGEST_QUOTE]}' is not a tensor type")
        if math.prod(filter(None, tensor.shape)) > _LARGEST_COUNT:
            raise _corrupt(name, f"the shape of {key[:_LONGEST_QUOTE]} is absurdly large")
        if start != reached or (end - start) * 8 != math.prod(tensor.shape) * _BITS[tensor.dtype]:
            raise _corrupt(name, f"the offsets of {key[:_LONGEST_QUOTE]} do not agree with its shape or its neighbours")
        reached = end
    return reached


def _corrupt(name: str, reason: str) -> FindingError:
    return FindingError("header", f"The header of {name} is corrupt: {reason}.", FETCH_AGAIN)


def _truncated(name: str, size: int, expected: int) -> FindingError:
    return FindingError("shard", f"{name} is truncated: it has {size:,} of {expected:,} bytes.", FETCH_AGAIN)
