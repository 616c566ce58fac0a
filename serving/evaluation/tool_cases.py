"""Tools whose schemas leave a model no choice but a few known values, and texts that a tool parser may misread."""

import json
from dataclasses import dataclass
from itertools import product
from typing import Any

from serving.evaluation.chat_outputs import canonical_json


@dataclass(frozen=True)
class ForcedCall:
    kind: str
    function: dict[str, Any]
    allowed: dict[str, list[Any]]
    """Every value that the schema allows for each argument."""
    also_required: bool = False
    """Whether to send `tool_choice: "required"` too, for which a server builds another grammar."""

    def allows(self, name: str, arguments: str) -> bool:
        allowed = (dict(zip(self.allowed, values, strict=True)) for values in product(*self.allowed.values()))
        spellings = {canonical_json(json.dumps(each)) for each in allowed}
        return name == self.function["name"] and canonical_json(arguments) in spellings


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _only(kind: str, value: Any) -> dict[str, Any]:
    return {"type": kind, "enum": [value]}


def _function(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "description": "Call this when asked to.", "parameters": parameters}


_OPTIONS = {"depth": 2, "tags": ["7", True]}
_TAGS = 'a </tool_call> </parameter> </arg_value> <tool_call|> ")] b'

FORCED_CALLS = (
    ForcedCall(
        "`$ref`",
        _function(
            "book_seat",
            _object(seat={"$ref": "#/$defs/Seat"}, code={"$ref": "#/$defs/Code"})
            | {
                "$defs": {
                    "Seat": _object(row=_only("integer", 12), aisle=_only("boolean", False)),
                    "Code": _only("string", "42"),
                }
            },
        ),
        {"seat": [{"row": 12, "aisle": False}], "code": ["42"]},
        also_required=True,
    ),
    ForcedCall(
        "`anyOf` and null",
        _function(
            "set_limit",
            _object(
                limit={"anyOf": [_only("number", 2.5), {"type": "null"}]},
                label={"anyOf": [_only("string", "true"), {"type": "null"}]},
                retries={"type": ["integer", "null"], "enum": [3, None]},
            ),
        ),
        {"limit": [2.5, None], "label": ["true", None], "retries": [3, None]},
    ),
    ForcedCall(
        "an open object and a hyphen in its name",
        _function("web-search_2", _object(options={"type": "object", "const": _OPTIONS})),
        {"options": [_OPTIONS]},
    ),
    ForcedCall("tags in a string", _function("save_note", _object(body=_only("string", _TAGS))), {"body": [_TAGS]}),
)

FORCED_TEXTS = (
    "[1] A call starts with <tool_call> or <|tool_call>, and this is none.",
    'Wait. <tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call> Done.',
    "This ends in half a tag: <tool",
)
