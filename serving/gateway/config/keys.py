"""Reads API keys from the configuration, the keys file and the environment."""

import functools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from serving.catalog.documents import YamlFile, gc_paused, read_text
from serving.catalog.suggestions import did_you_mean
from serving.errors import UsageError
from serving.gateway.config.schema import GatewayConfig, KeyConfig, KeysFile, check_secret

KEYS_VARIABLE = "PATCHBAY_API_KEYS"
KEYS_FILE_VARIABLE = "PATCHBAY_API_KEYS_FILE"
_HEADING = re.compile(r"""^[^\w#\n]*+keys["']?\s*:""", re.MULTILINE)
_COMMENT = re.compile(r"^\s*#|(?<=[^,\s])\s+#")
_FORMERLY = re.compile(r"^[ \t]+(key-[0-9a-f]{12}):.*?# formerly (file-\d+)", re.MULTILINE)


@dataclass(frozen=True)
class KeySource:
    """The keys of one file or variable."""

    keys: Mapping[str, KeyConfig]
    places: Mapping[str, str]
    """Where each name is, such as `keys.yaml:3`. Errors give this, since a name may be a misplaced secret."""


def derived_name(secret: str) -> str:
    """A plain key's name. It shares nothing with the digest by which the key is looked up."""
    return "key-" + sha256(f"patchbay key name:{secret}".encode()).hexdigest()[:12]


def keys_file_of(config: GatewayConfig, environment: Mapping[str, str]) -> Path | None:
    return config.keys_file or (Path(path) if (path := environment.get(KEYS_FILE_VARIABLE)) else None)


def split_line(line: str) -> tuple[list[str], str]:
    """The keys on a line of a plain list, unchecked, and its comment."""
    end = comment.start() if (comment := _COMMENT.search(line)) else len(line)
    return [word.strip() for word in line[:end].split(",") if word.strip()], line[end:].strip()


def _plain_source(words: Iterable[tuple[str, str]]) -> KeySource:
    keys: dict[str, KeyConfig] = {}
    places: dict[str, str] = {}
    for place, word in words:
        try:
            name = derived_name(check_secret(word))
        except ValueError as error:
            raise UsageError(f"{place}: {error}. Separate keys with commas or line breaks.") from None
        keys.setdefault(name, KeyConfig(key=(word,)))
        places.setdefault(name, place)
    return KeySource(keys, places)


def _yaml_source(path: Path, file: YamlFile, keys: Mapping[str, KeyConfig]) -> KeySource:
    lines = file.lines_under("keys")
    return KeySource(keys, {name: f"{path}:{lines.get(name, 1)}" for name in keys})


def has_names(path: Path, text: str) -> bool:
    """Whether a keys file is YAML, and not a list of plain keys."""
    return path.suffix.lower() in (".yaml", ".yml") or bool(_HEADING.search(text))


def read_keys_text(path: Path) -> str:
    """A byte that is not UTF-8 is an error only where it is parsed, so a plain list's comments may have one."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        # What names no file may be a key, given in place of the path.
        folder = f" in {path.parent.absolute()}" if os.path.isdir(path.parent) else ""  # noqa: PTH112 - never raises
        raise UsageError(
            f"Cannot read the keys file{folder}: {getattr(error, 'strerror', error)}. "
            f"Check its path in 'keys-file', {KEYS_FILE_VARIABLE} or --file."
        ) from None
    return read_text(path, errors="surrogateescape")


@functools.lru_cache(maxsize=1)
def _parse(path: Path, text: str) -> KeySource | str:
    """The keys or the error. A refused reload asks twice, and so does one that changes only the configuration."""
    try:
        if has_names(path, text):
            file = YamlFile(path, text, has_secrets=True)
            return _yaml_source(path, file, file.validate(KeysFile).keys)
        lines = enumerate(text.splitlines(), 1)
        return _plain_source((f"{path}:{number}", word) for number, line in lines for word in split_line(line)[0])
    except UsageError as error:
        return str(error)


def parse_keys(path: Path, text: str) -> KeySource:
    with gc_paused():
        parsed = _parse(path, text)
    if isinstance(parsed, str):
        raise UsageError(parsed)
    return parsed


def file_source(path: Path) -> KeySource:
    return parse_keys(path, read_keys_text(path))


def environment_source(environment: Mapping[str, str]) -> KeySource:
    words = (word for line in environment.get(KEYS_VARIABLE, "").splitlines() for word in split_line(line)[0])
    return _plain_source((f"{KEYS_VARIABLE}, key {number}", word) for number, word in enumerate(words, 1))


def load_config(path: Path) -> tuple[GatewayConfig, KeySource]:
    """The gateway's file, and the keys that it lists itself."""
    with gc_paused():
        file = YamlFile(path, read_text(path), has_secrets=True)
        config = file.validate(GatewayConfig)
        return config, _yaml_source(path, file, config.keys)


def merged(sources: Iterable[KeySource]) -> KeySource:
    """Raises UsageError if two keys have the same value or name."""
    keys: dict[str, KeyConfig] = {}
    places: dict[str, str] = {}
    holders: dict[bytes, str] = {}
    for source in sources:
        for name, key in source.keys.items():
            place, digests = source.places[name], key.digests
            if other := next((holders[digest] for digest in digests if digest in holders), None):
                raise UsageError(f"{place}: this key has the same value as the one at {other}. Give each its own.")
            if name in keys:
                raise UsageError(f"{place}: this key has the same name as the one at {places[name]}. Rename one.")
            holders |= dict.fromkeys(digests, place)
            keys[name], places[name] = key, place
    return KeySource(keys, places)


def all_keys(inline: KeySource, path: Path | None, environment: Mapping[str, str]) -> KeySource:
    """The configuration's, the environment's and the keys file's."""
    return merged([inline, environment_source(environment), *([file_source(path)] if path else [])])


def load_keys(config: GatewayConfig, environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    """Every key by name, for a configuration whose lines are not known."""
    inline = KeySource(config.keys, dict.fromkeys(config.keys, "'keys' in the configuration"))
    return dict(all_keys(inline, keys_file_of(config, environment), environment).keys)


def unknown_models(source: KeySource, config: GatewayConfig) -> list[str]:
    """A warning for each model that keys list and the gateway lacks."""
    places = {model: source.places[name] for name, key in source.keys.items() for model in key.models or ()}
    return [
        f"{place}: this key lists a model that is not under 'models'.{did_you_mean(model, config.models)}"
        for model, place in places.items()
        if model not in config.models
    ]


def numbered(names: Iterable[str], prefix: str) -> dict[str, str]:
    return {f"{prefix}-{number}": name for number, name in enumerate(names, 1)}


def positional_names(path: Path | None, environment: Mapping[str, str]) -> dict[str, str]:
    """Plain keys' names, by the names of their positions, under which ledgers of format 1 hold their usage."""
    names = numbered(environment_source(environment).keys, "env")
    if not path:
        return names
    if has_names(path, text := read_keys_text(path)):
        return names | {position: name for name, position in _FORMERLY.findall(text)}
    return names | numbered(parse_keys(path, text).keys, "file")


def cli_api_key(environment: Mapping[str, str]) -> str | None:
    """For a command that runs beside the gateway: the first in the variable, else the file's that sees most."""
    if listed := list(environment_source(environment).keys.values()):
        return listed[0].key[0]
    keys = file_source(Path(path)).keys.values() if (path := environment.get(KEYS_FILE_VARIABLE)) else ()
    usable = (key for key in keys if key.key and not key.expired)
    widest = max(usable, key=lambda key: (key.admin, math.inf if key.models is None else len(key.models)), default=None)
    return widest.key[0] if widest else None
