"""Renders options as vLLM flags, and parses flags. Malformed values are left for vLLM to report."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from serving.catalog.documents import dashed
from serving.catalog.settings import Options
from serving.errors import UsageError

SPECULATIVE_CONFIG = "speculative-config"

_SHORT_NAMES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "r": "node-rank",
    "q": "quantization",
    "cc": "compilation-config",
    "sc": "speculative-config",
}
_FLAG = re.compile(r"(?P<dashes>--?)(?P<name>[A-Za-z][\w-]*)(?:\.(?P<keys>[^=]+))?(?:=(?P<value>.*))?", re.DOTALL)


@dataclass(frozen=True)
class Flag:
    """One flag as the user typed it. `keys` is the path in a dotted flag such as --speculative-config.method."""

    name: str
    keys: tuple[str, ...]
    values: tuple[str, ...]
    typed: tuple[str, ...]


def parse_flags(words: Sequence[str]) -> list[Flag]:
    groups: list[tuple[re.Match[str], list[str]]] = []
    for word in words:
        if match := _FLAG.fullmatch(word):
            groups.append((match, []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise UsageError(f"Expected a vLLM flag such as --max-model-len, but got '{word}'.")
    flags = []
    for match, following in groups:
        name = dashed(match["name"])
        name = _SHORT_NAMES.get(name, name) if match["dashes"] == "-" else name.removeprefix("no-")
        attached = [] if match["value"] is None else [match["value"]]
        keys = tuple(match["keys"].split(".")) if match["keys"] else ()
        flags.append(Flag(name, keys, (*attached, *following), (match[0], *following)))
    return flags


def overlay(options: Options, flags: Sequence[Flag]) -> tuple[Options, list[str]]:
    """Apply the user's flags. Return the options that they do not override, and the arguments to append."""
    remaining = copy.deepcopy(options)
    words: list[str] = []
    for flag in flags:
        target = remaining.get(flag.name)
        # vLLM would let one dotted key replace the whole object, dropping the recipe's other keys unnoticed.
        if flag.keys and isinstance(target, dict) and len(flag.values) == 1:
            _set_key(target, flag.keys, flag.values[0])
        else:
            remaining.pop(flag.name, None)
            words += flag.typed
    return remaining, words


def _set_key(target: dict[str, JsonValue], keys: Sequence[str], text: str) -> None:
    for key in keys[:-1]:
        inner = target.get(key)
        if not isinstance(inner, dict):
            inner = target[key] = {}
        target = inner
    if keys[-1].endswith("+"):
        earlier = target.get(keys[-1][:-1])
        target[keys[-1][:-1]] = [*(earlier if isinstance(earlier, list) else []), *text.split(",")]
        return
    try:
        target[keys[-1]] = json.loads(text)
    except ValueError:
        target[keys[-1]] = text


def render(options: Options) -> list[str]:
    """Render options: true is --name, false is --no-name, a list is several values, a dict is JSON, null is omitted."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_text, value)] if value else []
        elif value is not None:
            text = _text(value)
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return words


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def last_values(flags: Sequence[Flag], name: str) -> tuple[str, ...]:
    return next((flag.values for flag in reversed(flags) if flag.name == name and flag.values), ())


def last_value(flags: Sequence[Flag], name: str) -> str | None:
    return next(iter(last_values(flags, name)), None)


def speculative_config(flags: Sequence[Flag]) -> dict[str, Any] | None:
    """Merge --speculative-config's JSON and dotted flags into one dict. None without speculative decoding."""
    own = [flag for flag in flags if flag.name == SPECULATIVE_CONFIG and len(flag.values) == 1]
    if not own and not any(flag.name in ("spec-method", "spec-model", "spec-tokens") for flag in flags):
        return None
    try:
        whole = dict(json.loads(last_value([flag for flag in own if not flag.keys], SPECULATIVE_CONFIG) or "{}"))
    except (ValueError, TypeError):
        return None
    merged: Any = overlay({SPECULATIVE_CONFIG: whole}, [flag for flag in own if flag.keys])[0][SPECULATIVE_CONFIG]
    return {key.replace("-", "_"): value for key, value in merged.items()}


def draft_of(flags: Sequence[Flag]) -> tuple[str, str | None] | None:
    """Return the checkpoint and revision of a separate draft model, or None if there is none."""
    settings = speculative_config(flags) or {}
    model, revision = last_value(flags, "spec-model") or settings.get("model"), settings.get("revision")
    return (model, revision and str(revision)) if isinstance(model, str) and "/" in model else None


def adapter_path(module: str) -> str | None:
    """Return the folder or hub id in one value of --lora-modules, which is NAME=PATH or JSON."""
    try:
        path = json.loads(module)["path"] if module.startswith("{") else module.split("=")[1]
    except (ValueError, LookupError):
        return None
    return path if isinstance(path, str) else None


def with_adapter_path(module: str, path: str) -> str:
    settings = json.loads(module) if module.startswith("{") else {"name": module.split("=")[0]}
    return json.dumps(settings | {"path": path})
