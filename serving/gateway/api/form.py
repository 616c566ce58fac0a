"""Finds and changes `model` in a multipart form, without copying its files, and in a query string."""

from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from urllib.parse import quote, unquote_to_bytes

from serving.gateway.api.json_body import MAX_NAME_BYTES, Pieces, duplicate_model, invalid_body

MAX_PARTS = 128
_MAX_HEAD_BYTES = 4096
# The time that `email` takes grows with the square of a header's parameters.
_MAX_SEPARATORS = 64


class Form:
    def __init__(self, raw: bytearray, content_type: bytes) -> None:
        self._view = memoryview(raw)
        self._parts: list[slice] = []
        self._model: slice | None = None
        self._split(raw, b"\r\n--" + _boundary(content_type))
        name = self._view[self._model][:MAX_NAME_BYTES] if self._model else b""
        self.model = bytes(name).decode(errors="replace") or None

    def _split(self, raw: bytearray, delimiter: bytes) -> None:
        # The first delimiter needs no line break before it.
        found = -2 if raw.startswith(delimiter[2:]) else raw.find(delimiter)
        for _ in range(MAX_PARTS):
            start = found + len(delimiter)
            if found != -1 and raw.startswith(b"--", start):
                return
            head_end = raw.find(b"\r\n\r\n", start, start + _MAX_HEAD_BYTES)
            if -1 in (found, head_end) or (found := raw.find(delimiter, head_end + 2)) == -1:
                raise invalid_body(
                    "The multipart body is cut short, or does not use the boundary that Content-Type names."
                )
            self._parts.append(slice(start, found))
            if _part_name(bytes(raw[start:head_end])) == "model":
                if self._model:
                    raise duplicate_model()
                self._model = slice(head_end + 4, found)
        raise invalid_body(f"The body has more than {MAX_PARTS} parts.")

    def edited(self, model: str | None = None) -> Pieces:
        """The form with this model, if it names one."""
        if model is None or self._model is None:
            return [self._view]
        return [self._view[: self._model.start], model.encode(), self._view[self._model.stop :]]

    def without_boundary(self) -> Pieces:
        """What stays the same when a client sends the form again, under a new random boundary."""
        return [self._view[part] for part in self._parts]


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
    _check_separators(head)
    try:
        part = BytesHeaderParser().parsebytes(head.lstrip())
        return collapse_rfc2231_value(part.get_param("name", "", header="content-disposition"))
    except (TypeError, ValueError):
        raise invalid_body("A part of the form has a malformed Content-Disposition.") from None


def query_with_model(query: bytes, model: str) -> bytes:
    named = b"model=" + quote(model).encode()
    return b"&".join(named if unquote_to_bytes(pair).startswith(b"model=") else pair for pair in query.split(b"&"))
