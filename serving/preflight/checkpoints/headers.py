"""Reads a safetensors header and validates it by the same rules as the safetensors library."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec

from serving.preflight.report import FindingError

# The safetensors library rejects a larger header.
MAX_HEADER_BYTES = 100_000_000
REDOWNLOAD = "Download or export the file again."

_LENGTH_PREFIX_BYTES = 8
_MAX_QUOTED_CHARS = 200
_MAX_COUNT = 2**63 - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
# No real tensor has more dimensions, and the product of millions of them would take hours.
_Shape = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}

# (file name, offset, length) -> (those bytes, the size of the whole file)
ReadRange = Callable[[str, int, int], tuple[bytes, int]]


class Tensor(msgspec.Struct, gc=False):
    dtype: str
    shape: _Shape
    data_offsets: tuple[_Count, _Count]


class _Metadata(msgspec.Struct):
    texts: dict[str, str] | None = msgspec.field(default=None, name="__metadata__")


def read_header(name: str, read: ReadRange) -> tuple[bytes, dict[str, Tensor]]:
    """Returns the file's bytes up to the end of the header, and the tensors that the header lists."""
    start, size = read(name, 0, _LENGTH_PREFIX_BYTES)
    if start == b"version ":
        raise FindingError(
            "shard", f"{name} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in its folder."
        )
    if len(start) < _LENGTH_PREFIX_BYTES:
        raise _truncated(name, size, _LENGTH_PREFIX_BYTES)
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise _corrupt(name, f"it is too large: it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if size < _LENGTH_PREFIX_BYTES + length:
        raise _truncated(name, size, _LENGTH_PREFIX_BYTES + length)
    text = read(name, _LENGTH_PREFIX_BYTES, length)[0] if length else b""
    tensors = _parse(name, text)
    expected = _LENGTH_PREFIX_BYTES + length + _data_size(name, tensors)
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
    offset = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        start, end = tensor.data_offsets
        if tensor.dtype not in _BITS:
            raise _corrupt(name, f"'{tensor.dtype[:_MAX_QUOTED_CHARS]}' is not a tensor type")
        if math.prod(filter(None, tensor.shape)) > _MAX_COUNT:
            raise _corrupt(name, f"the shape of {key[:_MAX_QUOTED_CHARS]} is absurdly large")
        if start != offset or (end - start) * 8 != math.prod(tensor.shape) * _BITS[tensor.dtype]:
            raise _corrupt(
                name, f"the offsets of {key[:_MAX_QUOTED_CHARS]} do not agree with its shape or its neighbours"
            )
        offset = end
    return offset


def _corrupt(name: str, reason: str) -> FindingError:
    return FindingError("header", f"The header of {name} is corrupt: {reason}.", REDOWNLOAD)


def _truncated(name: str, size: int, expected: int) -> FindingError:
    return FindingError("shard", f"{name} is truncated: it has {size:,} of {expected:,} bytes.", REDOWNLOAD)
