"""The options and environment that each layer of configuration may set."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from serving.catalog.documents import Document, dashed, key_error

Options = dict[str, JsonValue]

_OPTION_NAME = re.compile(r"[a-z][a-z0-9-]*")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SWITCH_WORDS = {"true": True, "false": False}


def _normalise_options(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    options: dict[str, Any] = {}
    for key, value in data.items():
        name = dashed(str(key)).removeprefix("--")
        if not _OPTION_NAME.fullmatch(name):
            raise key_error(key, f"'{key}' is not an option name. Write vLLM's long name, such as max-model-len")
        if isinstance(value, str):
            value = _SWITCH_WORDS.get(value.lower(), value)
        if name.startswith("no-") and isinstance(value, bool):
            name, value = name.removeprefix("no-"), not value
        if name in options:
            raise key_error(key, f"'{name}' is given twice")
        options[name] = value
    return options


def _normalise_environment(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    for name in data:
        if not _VARIABLE_NAME.fullmatch(str(name)):
            raise key_error(name, f"'{name}' is not the name of an environment variable")
    # vLLM reads its switches with int().
    return {name: int(value) if isinstance(value, bool) else value for name, value in data.items()}


_Environment = Annotated[
    dict[str, str], BeforeValidator(_normalise_environment, json_schema_input_type=dict[str, str | bool])
]


class Settings(Document):
    options: Annotated[Options, BeforeValidator(_normalise_options)] = Field(
        default_factory=dict,
        description="vLLM's options, by their long names. `true` is `--name`, `false` is `--no-name`, a list is "
        "several values, a mapping is JSON, and `null` drops an earlier setting.",
    )
    env: _Environment = Field(default_factory=dict, description="Environment variables.")
