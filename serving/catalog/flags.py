"""Turns options into vLLM's command line, and reads the user's own flags far enough to let them win."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from serving.catalog.documents import dashed
from serving.catalog.settings import Options
from serving.errors import UsageError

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
    """Return the options that the user's flags leave standing, and the words to put after them."""
    standing = copy.deepcopy(options)
    words: list[str] = []
    for flag in flags:
        target = standing.get(flag.name)
        # vLLM would let one dotted key replace the whole object, dropping the recipe's other keys unnoticed.
        if flag.keys and isinstance(target, dict) and len(flag.values) == 1:
            _set_key(target, flag.keys, flag.values[0])
        else:
            standing.pop(flag.name, None)
            words += flag.typed
    return standing, words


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
    """true is --name, false is --no-name, a list is several values, a mapping is JSON, and null is left out."""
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
