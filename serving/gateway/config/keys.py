"""Reads API keys from the configuration, the keys file and the environment."""

import math
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

from serving.catalog.documents import load_document, read_text
from serving.errors import UsageError
from serving.gateway.config.schema import GatewayConfig, KeyConfig, KeysFile, check_secret

KEYS_VARIABLE = "PATCHBAY_API_KEYS"
KEYS_FILE_VARIABLE = "PATCHBAY_API_KEYS_FILE"


def keys_file_of(config: GatewayConfig, environment: Mapping[str, str]) -> Path | None:
    return config.keys_file or (Path(path) if (path := environment.get(KEYS_FILE_VARIABLE)) else None)


def plain_keys(text: str, source: object) -> list[str]:
    """Keys between commas or on lines of their own."""
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    try:
        return [check_secret(word) for line in lines for word in line.split(",") if word.strip()]
    except ValueError as error:
        raise UsageError(f"{source}: {error}. Separate keys with commas or line breaks.") from None


def derived_name(secret: str) -> str:
    """A plain key's name. It shares nothing with the digest by which the key is looked up."""
    return "key-" + sha256(f"patchbay key name:{secret}".encode()).hexdigest()[:12]


def _named(secrets: list[str]) -> dict[str, KeyConfig]:
    return {derived_name(secret): KeyConfig(key=(secret,)) for secret in secrets}


def _numbered(names: Iterable[str], prefix: str) -> dict[str, str]:
    return {f"{prefix}-{number}": name for number, name in enumerate(names, 1)}


def numbered_names(config: GatewayConfig, environment: Mapping[str, str]) -> dict[str, str]:
    """Plain keys' names, by the names of their positions, under which ledgers of format 1 hold their usage."""
    names = _numbered(environment_keys(environment), "env")
    if (path := keys_file_of(config, environment)) and not has_names(path, read_text(path)):
        names |= _numbered(read_keys_file(path), "file")
    return names


def has_names(path: Path, text: str) -> bool:
    """Whether a keys file is YAML, and not a list of plain keys."""
    return path.suffix.lower() in (".yaml", ".yml") or bool(re.search(r"""^\W*keys["']?\s*:""", text, re.MULTILINE))


def read_keys_file(path: Path) -> dict[str, KeyConfig]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot read the keys file {path}: {error.strerror}.") from None
    if has_names(path, text):
        return load_document(path, KeysFile).keys
    return _named(plain_keys(text, path))


def environment_keys(environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    return _named(plain_keys(environment.get(KEYS_VARIABLE, ""), KEYS_VARIABLE))


def load_keys(config: GatewayConfig, environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    """Every key by name: the configuration's, the keys file's and the environment's."""
    keys = dict(config.keys)
    sources = [environment_keys(environment)]
    if path := keys_file_of(config, environment):
        sources.append(read_keys_file(path))
    for source in sources:
        if repeated := keys.keys() & source.keys():
            raise UsageError(f"Two keys are named '{min(repeated)}'. Rename one.")
        keys |= source
    holders: dict[bytes, str] = {}
    for name, key in keys.items():
        for digest in key.digests:
            if (holder := holders.setdefault(digest, name)) != name:
                raise UsageError(f"The keys '{holder}' and '{name}' have the same value. Give each its own.")
    return keys


def own_key(environment: Mapping[str, str]) -> str | None:
    """For a command that runs beside the gateway: the first in the variable, else the file's that sees most."""
    if listed := plain_keys(environment.get(KEYS_VARIABLE, ""), KEYS_VARIABLE):
        return listed[0]
    keys = read_keys_file(Path(path)).values() if (path := environment.get(KEYS_FILE_VARIABLE)) else ()
    usable = (key for key in keys if key.key and not key.expired)
    widest = max(usable, key=lambda key: (math.inf if key.models is None else len(key.models), key.admin), default=None)
    return widest.key[0] if widest else None
