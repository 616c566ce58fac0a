"""Splits a JSON body into its top-level fields and changes some, without building or copying their values."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from serving.gateway.api.errors import ApiError

MIB = 2**20
MAX_FIELDS = 1024
MAX_FIELD_NAME = 256
MAX_NAME_BYTES = 2048
# A decoded name can take seven times its bytes. Above this size, each name's length is checked before it is decoded.
_MAX_UNCHECKED_BYTES = MIB
# `json.loads` and `json.dumps` take up to 14 times a text's bytes, and 200 bytes for each value.
_LENIENT_SHARE_OF_LIMIT = 1 / 5
_LIMIT_BYTES_PER_LENIENT_VALUE = 256
_MAX_LAZILY_LOCATED_FIELDS = 32
_WHITESPACE_BLOCK = 4096

_BOM = b"\xef\xbb\xbf"
# One character takes up to ten steps of this pattern, as in `\ud83d\ude00`.
_NAME = re.compile(rb'"(?:[^"\\]|\\.){0,%d}(")?' % (10 * MAX_FIELD_NAME))
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_TRUE = Raw(b"true")

Fields = dict[str, Raw]
Pieces = list[bytes | memoryview]
_Span = tuple[str, int, int]
"""A field's name, and where its value starts and ends."""


def invalid_body(message: str) -> ApiError:
    return ApiError(400, "invalid_body", message)


def duplicate_model() -> ApiError:
    return invalid_body("The body gives 'model' more than once.")


def _too_many_fields() -> ApiError:
    return invalid_body(f"The body has more than {MAX_FIELDS} top-level fields.")


def _name_too_long() -> ApiError:
    return invalid_body(f"A field's name is longer than {MAX_FIELD_NAME} characters.")


class JsonBody:
    """One JSON object, parsed as vLLM parses it. A body that is not standard JSON in UTF-8 is rewritten in place."""

    __slots__ = ("_data", "_members", "_spans", "fields")

    def __init__(self, raw: bytearray, limit: float = 64 * MIB) -> None:
        """`limit` is the size limit for bodies. Parsing takes at most three times that much memory."""
        if raw.startswith(_BOM):
            del raw[: len(_BOM)]
        self._data = raw
        try:
            members = _split(raw)
            self._members = _rewrite(raw, members, limit) if isinstance(members, str) else members
        except RecursionError:
            raise invalid_body("The body is nested too deeply.") from None
        self.fields: Fields = dict(self._members)
        if len(self.fields) < len(self._members) and sum(name == "model" for name, _ in self._members) > 1:
            raise duplicate_model()
        # With many fields, locate them now: time spent here is charged to the key, and time in `edited` is not.
        self._spans = self._locate() if len(self._members) > _MAX_LAZILY_LOCATED_FIELDS else None

    def _locate(self) -> list[_Span]:
        lengths = (len(value) for _, value in self._members)
        return list(_spans(self._data, lambda _: next(lengths)))

    def edited(self, changes: Mapping[str, bytes]) -> Pieces:
        """Returns the body with these fields set to these JSON values. All other bytes are unchanged."""
        view, kept = memoryview(self._data), 0
        if not changes:
            return [view]
        pieces: Pieces = []
        if not self.fields.keys().isdisjoint(changes):
            for (name, old), (_, start, end) in zip(self._members, self._spans or self._locate(), strict=True):
                if name in changes:
                    # Only the last duplicate counts. Setting each one would let a body grow a thousandfold.
                    pieces += view[kept:start], changes[name] if old is self.fields[name] else b"null"
                    kept = end
        added = b""
        for name, value in changes.items():
            if name not in self.fields:
                added += b',"%b":%b' % (name.encode(), value)
        closing = self._data.rfind(b"}")
        return [*pieces, view[kept:closing], (added if self.fields else added[1:]) + b"}", view[closing + 1 :]]


class _Name:
    """A key type unknown to msgspec, so that `dec_hook` sees every field name, duplicates included."""


_names: list[str] = []


def _record_name(_: type, name: str) -> _Name:
    _names.append(name)
    if len(_names) > MAX_FIELDS:
        raise _too_many_fields()
    if len(name) > MAX_FIELD_NAME:
        raise _name_too_long()
    return _Name()


_decode_object = msgspec.json.Decoder(dict[_Name, Raw], dec_hook=_record_name).decode
_decode_value = msgspec.json.Decoder(Raw).decode
_decode_name = msgspec.json.Decoder(str | None).decode


def _split(data: bytearray) -> list[tuple[str, Raw]] | str:
    """Returns the fields in order, or a message that says why this is not a standard JSON object."""
    try:
        if len(data) > _MAX_UNCHECKED_BYTES:
            return _views(data, lambda start: _value_length(data, start))
        values = _decode_object(data).values()
        return list(zip(_names, values, strict=True))
    except (msgspec.DecodeError, ValueError) as error:
        return str(error).removeprefix("JSON is malformed: ")
    finally:
        _names.clear()


def _views(data: bytearray, length_at: Callable[[int], int]) -> list[tuple[str, Raw]]:
    return [(name, Raw(memoryview(data)[start:end])) for name, start, end in _spans(data, length_at)]


def _spans(data: bytearray, length_at: Callable[[int], int]) -> Iterator[_Span]:
    at, count = _consume(data, _skip_whitespace(data, 0), b"{"), 0
    while not data.startswith(b"}", at):
        if count == MAX_FIELDS:
            raise _too_many_fields()
        if not (match := _NAME.match(data, _consume(data, at, b",") if count else at)):
            raise ValueError(f"expected a field's name (byte {at})")
        if not match[1] or len(name := json.loads(match[0].decode())) > MAX_FIELD_NAME:
            raise _name_too_long()
        start = _consume(data, _skip_whitespace(data, match.end()), b":")
        end = start + length_at(start)
        yield name, start, end
        at, count = _skip_whitespace(data, end), count + 1
    if _consume(data, at, b"}") < len(data):
        raise ValueError(f"trailing characters (byte {at + 1})")


def _consume(data: bytearray, at: int, token: bytes) -> int:
    if not data.startswith(token, at):
        raise ValueError(f"expected '{token.decode()}' (byte {at})")
    return _skip_whitespace(data, at + 1)


def _skip_whitespace(data: bytearray, at: int) -> int:
    while data[at : at + 1].isspace():
        piece = data[at : at + _WHITESPACE_BLOCK]
        at += len(piece) if piece.isspace() else len(piece) - len(piece.lstrip())  # `isspace` is several times faster
    return at


def _value_length(data: bytearray, start: int) -> int:
    """msgspec cannot stop after one value, but its error says where the next token begins."""
    try:
        return len(_decode_value(memoryview(data)[start:]))
    except msgspec.DecodeError as error:
        if not (trailing := _TRAILING.search(str(error))):
            raise
    end = start + int(trailing[1]) - 1
    while (piece := data[max(start, end - _WHITESPACE_BLOCK) : end]).isspace():
        end -= len(piece)
    return end - len(piece) + len(piece.rstrip()) - start


def _rewrite(data: bytearray, problem: str, limit: float) -> list[tuple[str, Raw]]:
    """Normalize a body that only `json.loads`, vLLM's parser, accepts.

    It may have UTF-16, UTF-32, NaN, Infinity or lone surrogates.
    """
    limit = max(limit, 8 * MIB)
    max_bytes, max_values = limit * _LENIENT_SHARE_OF_LIMIT, int(limit / _LIMIT_BYTES_PER_LENIENT_VALUE)
    if len(data) > max_bytes or sum(map(data.count, b",[{")) > max_values:
        raise invalid_body(
            f"The body is not valid JSON in UTF-8: {problem}. NaN, Infinity, lone surrogates, UTF-16 and UTF-32 are "
            f"accepted only in a body of at most {max_bytes / MIB:.1f} MiB and {max_values} commas and brackets."
        )
    members = [(_dump(name), _dump(value)) for name, value in _load_members(data)]
    data[:] = b"{%b}" % b",".join(map(b":".join, members))
    lengths = (len(value) for _, value in members)
    return _views(data, lambda _: next(lengths))


def _load_members(data: bytearray) -> list[tuple[str, Any]]:
    outermost: list[tuple[str, Any]] = []

    def keep_last(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal outermost
        outermost = pairs
        return dict(pairs)

    try:
        document = json.loads(data, object_pairs_hook=keep_last)
    except ValueError as error:
        raise invalid_body(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise invalid_body("The body must be a JSON object.")
    if len(outermost) > MAX_FIELDS:
        raise _too_many_fields()
    return outermost


def _dump(value: object) -> bytes:
    """A lone surrogate has no UTF-8, and becomes its JSON escape."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def name_field(fields: Fields, field: str) -> str | None:
    """Returns a short string field, such as `model`. Null and "" count as absent, as they do in vLLM."""
    if (raw := fields.get(field)) is None:
        return None
    try:
        if len(raw) <= MAX_NAME_BYTES:
            name: str | None = _decode_name(raw)
            return name or None
    except (msgspec.DecodeError, ValueError):
        pass
    raise invalid_body(f"'{field}' must be a string of at most {MAX_NAME_BYTES} bytes.")


def is_true(fields: Fields, field: str) -> bool:
    return fields.get(field) == _TRUE
