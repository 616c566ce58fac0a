"""Inspects a request's prompts, using memory that does not grow with their size."""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from serving.gateway.api.json_body import MIB, Fields

MAX_EXACT_ITEMS = 4096
_MAX_VISITS = 50_000
_MAX_REREAD_BYTES = 32 * MIB
_CHUNK_BYTES = 2**16

_FIRST_ITEM = re.compile(rb"\[\s*+([^\]])")
_UUID_SPELLINGS = (b'"uuid"', rb"\u0075", rb"\u006")
_NULL = Raw(b"null")
# Conversations, and the two sides of a score or a rerank.
_MEDIA_FIELDS = ["messages", "input", "query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2"]

# msgspec skips the items for which an array-like struct has no field.
_Head = msgspec.defstruct(
    "_Head", [(f"item{index}", Raw, None) for index in range(MAX_EXACT_ITEMS + 1)], array_like=True, gc=False
)
_decode_head = msgspec.json.Decoder(_Head).decode


def _items(array: Raw) -> tuple[Raw, ...] | None:
    """Split an array. Returns None if it has too many items, or if one holds NaN or a lone surrogate."""
    try:
        items = msgspec.structs.astuple(_decode_head(array))
        return items[: items.index(None)]
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _chunks(raw: Raw, overlap: int = 0) -> Iterator[bytes]:
    """Yields the value in copied chunks, since a Raw has no `count` or `find` and may be too large to copy at once."""
    view = memoryview(raw)
    return (bytes(view[at : at + _CHUNK_BYTES + overlap]) for at in range(0, len(view), _CHUNK_BYTES))


def _count(raw: Raw, byte: bytes) -> int:
    return sum(chunk.count(byte) for chunk in _chunks(raw))


def list_shape(raw: Raw) -> tuple[int, bytes]:
    """A JSON array's length and its first item's first byte; (0, b"") for an empty array or another value.

    It is exact for numbers, for lists of numbers, and for up to MAX_EXACT_ITEMS strings or objects.
    Otherwise it is an upper bound for the items of the first one's type: vLLM takes no list that mixes them.
    """
    if not (match := _FIRST_ITEM.match(memoryview(raw))):
        return 0, b""
    first = bytes(match[1])
    if first == b"[":
        return _count(raw, b"[") - 1, first
    if first not in b'"{':
        return _count(raw, b",") + 1, first
    if (items := _items(raw)) is not None:
        return len(items), first
    return _count(raw, first) // (2 if first == b'"' else 1), first


def _may_contain_uuid(raw: Raw) -> bool:
    return any(spelling in chunk for chunk in _chunks(raw, overlap=5) for spelling in _UUID_SPELLINGS)


class _Node(msgspec.Struct, gc=False):
    """A message, or a part of one."""

    uuid: Raw = _NULL
    role: Raw = _NULL
    content: Raw = _NULL
    output: Raw = _NULL


_decode_node = msgspec.json.Decoder(_Node).decode


def has_media_uuid(fields: Fields) -> bool:
    """Whether a content part has a `uuid`, which keys vLLM's media caches. Also True if that cannot be ruled out."""
    pending = [(fields[name], False) for name in _MEDIA_FIELDS if name in fields]
    # Each level of nesting is read anew, so the work is limited.
    bytes_left = _MAX_REREAD_BYTES + sum(len(raw) for raw, _ in pending)
    for _ in range(_MAX_VISITS):
        if not pending:
            return False
        raw, in_content = pending.pop()
        first_byte = bytes(memoryview(raw)[:1])
        if first_byte not in (b"[", b"{") or not _may_contain_uuid(raw):
            continue
        if (bytes_left := bytes_left - len(raw)) < 0:
            return True
        if first_byte == b"[":
            if (items := _items(raw)) is None or len(pending) > _MAX_VISITS:
                return True
            pending += [(item, in_content) for item in items]
            continue
        try:
            node = _decode_node(raw)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return True
        if node.uuid != _NULL and (in_content or node.role == _NULL):
            return True
        pending += (node.content, True), (node.output, True)
    return True
