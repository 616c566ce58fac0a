"""Reads a request's JSON. Values of the wrong type are mostly left for vLLM to reject."""

import base64
from collections.abc import Collection, Iterator
from typing import Any

Json = dict[str, Any]

_MAX_NAME = 100
_TEXT_MEDIA_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


class RequestError(Exception):
    """`param` is the path of the part at fault, such as `messages[2].content[0]`."""

    def __init__(self, param: str, message: str, code: str = "unsupported_parameter", status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def printable(name: object) -> str:
    return ascii(name[:_MAX_NAME])[1:-1] if isinstance(name, str) else type(name).__name__


def child(path: str, name: str) -> str:
    return f"{path}.{printable(name)}" if path else printable(name)


def unsupported(path: str, advice: str = "Remove it.") -> RequestError:
    return RequestError(path, f"'{path}' is not supported. {advice}")


def unsupported_value(path: str, value: object, advice: str = "") -> RequestError:
    message = f"'{printable(value)}' is not supported as '{path}'. {advice}"
    return RequestError(path, message.strip(), "unsupported_value")


def allow_only(value: object, path: str, known: Collection[str]) -> None:
    """Reject an object's other fields. An empty one asks for nothing, and SDKs send many of those back."""
    if isinstance(value, dict):
        for name, field in value.items():
            if name not in known and field not in (None, "", [], {}):
                raise unsupported(child(path, name))


def require_one_of(value: Json, path: str, name: str, allowed: Collection[object], advice: str = "") -> None:
    if (given := value.get(name)) is not None and not any(given == each for each in allowed):
        raise unsupported_value(child(path, name), given if isinstance(given, str) else ascii(given), advice)


def kind_of(value: Json, path: str, known: Collection[str], default: str | None = None) -> str:
    """Returns the object's `type`, which must be one of `known`."""
    kind = value.get("type") or default
    if not isinstance(kind, str) or kind not in known:
        raise unsupported_value(child(path, "type"), kind or "null", f"Use one of: {', '.join(sorted(known))}.")
    return kind


def objects(value: Json, path: str, name: str) -> Iterator[tuple[Json, str]]:
    """Yields each object in a list field, with its path."""
    if isinstance(items := value.get(name), list):
        for index, item in enumerate(items):
            where = f"{child(path, name)}[{index}]"
            if not isinstance(item, dict):
                raise RequestError(where, f"'{where}' must be an object.", "invalid_type")
            yield item, where


def mapping(value: Json, path: str, name: str) -> Json:
    """Returns an object field, or an empty object if it is absent."""
    if not isinstance(field := value.get(name) or {}, dict):
        raise RequestError(child(path, name), f"'{child(path, name)}' must be an object.", "invalid_type")
    return field


def string(value: Json, path: str, name: str, default: str | None = None) -> str:
    field = default if value.get(name) is None else value[name]
    if not isinstance(field, str):
        raise RequestError(child(path, name), f"'{child(path, name)}' must be a string.", "invalid_type")
    return field


def describe_tool(tool: object) -> bool:
    """Give a tool an empty description if it has none, since vLLM would pass None to the chat template to print."""
    if not isinstance(tool, dict) or tool.get("description") is not None:
        return False
    tool["description"] = ""
    return True


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def decode_text_file(media_type: str, data: str, path: str) -> str:
    """Returns the text of a base64 file."""
    if not media_type.startswith(_TEXT_MEDIA_TYPES):
        # Claude Code recognizes this wording, and goes on without the file.
        lead = "The PDF specified was not valid input. " if media_type == "application/pdf" else ""
        message = f"{lead}'{path}' is a document of type '{printable(media_type)}', which this model cannot read. "
        raise RequestError(path, message + "Send its text, or its pages as images.", "unsupported_value")
    try:
        return base64.b64decode(data, validate=True).decode()
    except ValueError:
        raise RequestError(path, f"'{path}' is not UTF-8 text in base64.", "invalid_value") from None
