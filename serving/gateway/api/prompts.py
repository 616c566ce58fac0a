"""Looks inside a request's prompts, in memory that does not grow with their size."""

import re

import msgspec
from msgspec import Raw

from serving.gateway.api.json_body import MIB, Fields

MAX_EXACT_ITEMS = 4096
_MAX_VISITS = 10_000
_MAX_DEPTH = 4

_FIRST_ITEM = re.compile(rb"\[[ \t\r\n]*+([^\]])")
_UUID = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"')
_NULL = Raw(b"null")
# Conversations, and the two sides of a score or a rerank.
_MEDIA_FIELDS = ["messages", "input", "query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2"]

# msgspec skips the items for which an array-like struct has no field.
_Head = msgspec.defstruct(
    "_Head", [(f"item{index}", Raw, None) for index in range(MAX_EXACT_ITEMS + 1)], array_like=True, gc=False
)
_decode_head = msgspec.json.Decoder(_Head).decode


def _items(array: Raw) -> tuple[Raw, ...] | None:
    """None if there are too many, or if one holds NaN or a lone surrogate."""
    try:
        items = msgspec.structs.astuple(_decode_head(array))
        return items[: items.index(None)]
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _count(raw: Raw, characters: bytes) -> int:
    view = memoryview(raw)
    return sum(sum(map(bytes(view[at : at + MIB]).count, characters)) for at in range(0, len(view), MIB))


def list_shape(raw: Raw) -> tuple[int, bytes]:
    """A JSON array's length and its first item's first byte; (0, b"") for an empty array or another value.

    Past MAX_EXACT_ITEMS, the length is an upper bound for the items that are of the first one's type.
    """
    if not (match := _FIRST_ITEM.match(memoryview(raw))):
        return 0, b""
    first = bytes(match[1])
    if first not in b'"[{':
        return _count(raw, b",") + 1, first
    if (items := _items(raw)) is not None:
        return len(items), first
    found = _count(raw, first)
    return {b'"': found // 2, b"[": found - 1, b"{": found}[first], first


class _Node(msgspec.Struct, gc=False):
    """A message, or a part of one."""

    uuid: Raw = _NULL
    role: Raw = _NULL
    content: Raw = _NULL
    output: Raw = _NULL


_decode_node = msgspec.json.Decoder(_Node).decode


def has_media_uuid(fields: Fields) -> bool:
    """Whether a content part names its entry in vLLM's media caches. True also where a `uuid` cannot be placed."""
    pending = [(fields[name], 0) for name in _MEDIA_FIELDS if name in fields]
    for _ in range(_MAX_VISITS):
        if not pending:
            return False
        raw, depth = pending.pop()
        view = memoryview(raw)
        if view[:1] not in (b"[", b"{") or not _UUID.search(view):
            continue
        values = _items(raw) if view[:1] == b"[" else (raw,)
        if values is None or depth == _MAX_DEPTH:
            return True
        for value in values:
            if memoryview(value)[:1] != b"{":
                if depth == 0 and memoryview(value)[:1] == b"[":  # a batch of conversations
                    pending.append((value, 1))
                continue
            try:
                node = _decode_node(value)
            except (msgspec.DecodeError, ValueError, RecursionError):
                return True
            if node.uuid != _NULL and (depth or node.role == _NULL):
                return True
            pending += [(inner, depth + 1) for inner in (node.content, node.output) if _UUID.search(memoryview(inner))]
    return True
