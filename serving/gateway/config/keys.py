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
    locations: Mapping[str, str]
    """Where each key is defined, such as `keys.yaml:3`. Errors show this, since a name may be a misplaced secret."""


def derived_name(secret: str) -> str:
    """Returns a plain key's name: a hash that is unrelated to the digest used for authentication."""
    return "key-" + sha256(f"patchbay key name:{secret}".encode()).hexdigest()[:12]


def keys_file_path(config: GatewayConfig, environment: Mapping[str, str]) -> Path | None:
    return config.keys_file or (Path(path) if (path := environment.get(KEYS_FILE_VARIABLE)) else None)


def split_line(line: str) -> tuple[list[str], str]:
    """Returns the unvalidated keys on a line of a plain list, and the line's comment."""
    end = comment.start() if (comment := _COMMENT.search(line)) else len(line)
    return [word.strip() for word in line[:end].split(",") if word.strip()], line[end:].strip()


def _plain_source(words: Iterable[tuple[str, str]]) -> KeySource:
    keys: dict[str, KeyConfig] = {}
    locations: dict[str, str] = {}
    for location, word in words:
        try:
            name = derived_name(check_secret(word))
        except ValueError as error:
            raise UsageError(f"{location}: {error}. Separate keys with commas or line breaks.") from None
        keys.setdefault(name, KeyConfig(key=(word,)))
        locations.setdefault(name, location)
    return KeySource(keys, locations)


def _yaml_source(path: Path, file: YamlFile, keys: Mapping[str, KeyConfig]) -> KeySource:
    lines = file.lines_under("keys")
    return KeySource(keys, {name: f"{path}:{lines.get(name, 1)}" for name in keys})


def is_yaml_format(path: Path, text: str) -> bool:
    """Whether a keys file is YAML rather than a list of plain keys."""
    return path.suffix.lower() in (".yaml", ".yml") or bool(_HEADING.search(text))


def read_keys_text(path: Path) -> str:
    """Returns the file's text. Invalid UTF-8 is an error only where it is parsed, not in a plain list's comments."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        # The path is not quoted: a path that names no file may be a key given by mistake.
        folder = f" in {path.parent.absolute()}" if os.path.isdir(path.parent) else ""  # noqa: PTH112 - never raises
        raise UsageError(
            f"Cannot read the keys file{folder}: {getattr(error, 'strerror', error)}. "
            f"Check its path in 'keys-file', {KEYS_FILE_VARIABLE} or --file."
        ) from None
    return read_text(path, errors="surrogateescape")


@functools.lru_cache(maxsize=1)
def _parse(path: Path, text: str) -> KeySource | str:
    """Returns the keys or an error message. Cached, since a reload often parses an unchanged or rejected file again."""
    try:
        if is_yaml_format(path, text):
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
    """Returns the gateway's configuration, and the keys defined inline in it."""
    with gc_paused():
        file = YamlFile(path, read_text(path), has_secrets=True)
        config = file.validate(GatewayConfig)
        return config, _yaml_source(path, file, config.keys)


def merge_sources(sources: Iterable[KeySource]) -> KeySource:
    """Combine the sources. Raises UsageError if two keys have the same value or name."""
    keys: dict[str, KeyConfig] = {}
    locations: dict[str, str] = {}
    digest_locations: dict[bytes, str] = {}
    for source in sources:
        for name, key in source.keys.items():
            location, digests = source.locations[name], key.digests
            if other := next((digest_locations[digest] for digest in digests if digest in digest_locations), None):
                raise UsageError(f"{location}: this key has the same value as the one at {other}. Give each its own.")
            if name in keys:
                raise UsageError(f"{location}: this key has the same name as the one at {locations[name]}. Rename one.")
            digest_locations |= dict.fromkeys(digests, location)
            keys[name], locations[name] = key, location
    return KeySource(keys, locations)


def all_keys(inline: KeySource, path: Path | None, environment: Mapping[str, str]) -> KeySource:
    """Returns the inline keys together with those from the environment and the keys file."""
    return merge_sources([inline, environment_source(environment), *([file_source(path)] if path else [])])


def load_keys(config: GatewayConfig, environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    """Returns every key by name, for a configuration with no line numbers."""
    inline = KeySource(config.keys, dict.fromkeys(config.keys, "'keys' in the configuration"))
    return dict(all_keys(inline, keys_file_path(config, environment), environment).keys)


def unknown_models(source: KeySource, config: GatewayConfig) -> list[str]:
    """Returns a warning for each model that a key lists and the gateway does not have."""
    locations = {model: source.locations[name] for name, key in source.keys.items() for model in key.models or ()}
    return [
        f"{location}: this key lists a model that is not under 'models'.{did_you_mean(model, config.models)}"
        for model, location in locations.items()
        if model not in config.models
    ]


def _by_position(names: Iterable[str], prefix: str) -> dict[str, str]:
    return {f"{prefix}-{number}": name for number, name in enumerate(names, 1)}


def positional_names(path: Path | None, environment: Mapping[str, str]) -> dict[str, str]:
    """Maps positional names such as `env-1`, under which release 0.2 stored usage, to the plain keys' names."""
    names = _by_position(environment_source(environment).keys, "env")
    if not path:
        return names
    if is_yaml_format(path, text := read_keys_text(path)):
        return names | {position: name for name, position in _FORMERLY.findall(text)}
    return names | _by_position(parse_keys(path, text).keys, "file")


def cli_api_key(environment: Mapping[str, str]) -> str | None:
    """Returns the key that a CLI command sends: the first in the variable, or else the file's most privileged."""
    if listed := list(environment_source(environment).keys.values()):
        return listed[0].key[0]
    keys = file_source(Path(path)).keys.values() if (path := environment.get(KEYS_FILE_VARIABLE)) else ()
    usable = (key for key in keys if key.key and not key.expired)
    widest = max(usable, key=lambda key: (key.admin, math.inf if key.models is None else len(key.models)), default=None)
    return widest.key[0] if widest else None
