"""Finds and changes `model` in a multipart form, without copying its files, and in a query string."""

import logging
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import cast
from urllib.parse import quote, unquote_to_bytes

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from serving.gateway.api.errors import ApiError
from serving.gateway.api.json_body import MAX_NAME_BYTES, Pieces, duplicate_model, invalid_body

MAX_PARTS = 128
_MAX_HEAD_BYTES = 4096
# The time that `email` takes grows with the square of a header's parameters.
_MAX_SEPARATORS = 64

# The parser logs a warning that quotes the body for each malformed form.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass(slots=True)
class _Part:
    """A part's name, and the offsets in the body at which its headers start and its content starts and ends."""

    name: str
    start: int
    content_start: int
    end: int


class _PartFinder:
    """Callbacks for python-multipart, the parser that vLLM uses, which record each part's offsets."""

    def __init__(self, raw: bytearray) -> None:
        self._raw = raw
        self._part: _Part | None = None
        self.parts: list[_Part] = []
        self.complete = False

    def on_header_field(self, _: bytes, start: int, end: int) -> None:
        if self._part is None:
            if (head_end := self._raw.find(b"\r\n\r\n", start, start + _MAX_HEAD_BYTES)) == -1:
                raise _malformed()
            self._part = _Part(_part_name(bytes(self._raw[start:head_end])), start, head_end + 4, head_end + 4)

    def on_part_data(self, _: bytes, start: int, end: int) -> None:
        # Only the length is usable: content that resembles a boundary is reported from the parser's own buffer.
        if self._part:
            self._part.end += end - start

    def on_part_end(self) -> None:
        if self._part is None:
            raise invalid_body("A part of the form has no Content-Disposition.")
        self.parts.append(self._part)
        self._part = None

    def on_end(self) -> None:
        self.complete = True


def _find_parts(raw: bytearray, boundary: bytes) -> list[_Part]:
    # Counted first, because the parser runs Python code for each occurrence, even one that delimits no part.
    if raw.count(b"\r\n--" + boundary) + raw.startswith(b"--" + boundary) > MAX_PARTS:
        raise invalid_body(f"The body has more than {MAX_PARTS} parts.")
    finder = _PartFinder(raw)
    try:
        MultipartParser(
            boundary,
            {
                "on_header_field": finder.on_header_field,
                "on_part_data": finder.on_part_data,
                "on_part_end": finder.on_part_end,
                "on_end": finder.on_end,
            },
        ).write(cast(bytes, raw))
    except FormParserError:
        raise _malformed() from None
    if not finder.complete:
        raise _malformed()
    return finder.parts


def _malformed() -> ApiError:
    return invalid_body("The multipart body is malformed, truncated, or does not use the boundary in Content-Type.")


class Form:
    """A multipart/form-data body, held as views of the received bytes."""

    def __init__(self, raw: bytearray, content_type: bytes) -> None:
        self._view = memoryview(raw)
        self._parts = _find_parts(raw, _boundary(content_type))
        models = [slice(part.content_start, part.end) for part in self._parts if part.name == "model"]
        if len(models) > 1:
            raise duplicate_model()
        self._model = models[0] if models else None
        name = self._view[self._model][:MAX_NAME_BYTES] if self._model else b""
        self.model = bytes(name).decode(errors="replace") or None

    def edited(self, model: str | None = None) -> Pieces:
        """Returns the form with the value of its `model` part replaced, if it has one."""
        if model is None or self._model is None:
            return [self._view]
        return [self._view[: self._model.start], model.encode(), self._view[self._model.stop :]]

    def without_boundary(self) -> Pieces:
        """Returns the parts alone, which are identical when a client resends the form with a new random boundary."""
        return [self._view[part.start : part.end] for part in self._parts]


def _check_separators(head: bytes) -> None:
    if sum(map(head.count, b";\r\n")) > _MAX_SEPARATORS:
        raise invalid_body("The form has a header with too many parameters or lines.")


def _boundary(content_type: bytes) -> bytes:
    _check_separators(content_type)
    header = Message()
    header["content-type"] = content_type.decode("latin-1")
    try:
        boundary = header.get_boundary()
    except (TypeError, ValueError):
        boundary = None
    if header.get_content_type() != "multipart/form-data" or not boundary or not boundary.isascii():
        raise invalid_body("This route takes multipart/form-data with a boundary.")
    return boundary.encode()


def _part_name(head: bytes) -> str:
    """Unlike python-multipart, this decodes RFC 2231's `name*=`, which an engine with another parser may honor."""
    _check_separators(head)
    try:
        part = BytesHeaderParser().parsebytes(head.lstrip())
        return collapse_rfc2231_value(part.get_param("name", "", header="content-disposition"))
    except (TypeError, ValueError):
        raise invalid_body("A part of the form has a malformed Content-Disposition.") from None


def query_with_model(query: bytes, model: str) -> bytes:
    named = b"model=" + quote(model).encode()
    return b"&".join(named if unquote_to_bytes(pair).startswith(b"model=") else pair for pair in query.split(b"&"))
