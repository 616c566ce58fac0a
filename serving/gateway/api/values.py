"""Reads a request's scalar fields with pydantic, as vLLM does, so that `"stream": 1` and `"n": "2"` mean the same."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Raw
from pydantic import TypeAdapter

from serving.gateway.api.errors import ApiError

_MAX_BYTES = 2048
_TRUE, _FALSE = Raw(b"true"), Raw(b"false")
_T = TypeVar("_T")

BOOLEAN: TypeAdapter[bool | None] = TypeAdapter(bool | None)
_INTEGER: TypeAdapter[int | None] = TypeAdapter(int | None)
_STRING: TypeAdapter[str | None] = TypeAdapter(str | None)
_OBJECT: TypeAdapter[dict[str, Any] | None] = TypeAdapter(dict[str, Any] | None)


def invalid_field(name: str, kind: str) -> ApiError:
    return ApiError(400, "invalid_body", f"'{name}' must be {kind}.")


def _read(raw: Raw, name: str, adapter: TypeAdapter[_T], kind: str) -> _T:
    if len(raw) > _MAX_BYTES:
        raise invalid_field(name, f"{kind} of at most {_MAX_BYTES} bytes")
    try:
        return adapter.validate_python(json.loads(bytes(raw)))
    except (ValueError, RecursionError):
        raise invalid_field(name, kind) from None


def boolean(fields: Mapping[str, Raw], name: str) -> bool:
    if (raw := fields.get(name)) is None or raw == _FALSE:
        return False
    return raw == _TRUE or bool(_read(raw, name, BOOLEAN, "a boolean"))


def integer(fields: Mapping[str, Raw], name: str) -> int | None:
    if (raw := fields.get(name)) is None:
        return None
    if len(raw) < 20 and (digits := bytes(raw)).isdigit():
        return int(digits)
    return _read(raw, name, _INTEGER, "an integer")


def string(fields: Mapping[str, Raw], name: str) -> str | None:
    return None if (raw := fields.get(name)) is None else _read(raw, name, _STRING, "a string")


def mapping(fields: Mapping[str, Raw], name: str) -> dict[str, Any] | None:
    return None if (raw := fields.get(name)) is None else _read(raw, name, _OBJECT, "an object")
