"""Finds the keys that a rejected file still lists, so that an error in it keeps no removed key valid."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from serving.catalog.documents import compose, dashed, decode
from serving.gateway.config.schema import KeyConfig

_COMMENT = re.compile(r"(?:^|\s)#.*", re.MULTILINE)
_HASH = re.compile(r"sha256:[0-9a-f]{64}", re.IGNORECASE)
_WORD = re.compile(r"""[^\s,\[\]{}"']+""")


class ListedKeys:
    """A best-effort reading of a file that may be invalid, truncated or missing."""

    def __init__(self, content: bytes | None) -> None:
        # A hash may be written in capitals.
        text = _HASH.sub(lambda found: found[0].lower(), decode(content or b"", errors="replace"))
        try:
            self._root = compose(text)
        except yaml.YAMLError:
            self._root = None
        self._named: set[tuple[str, str]] = set()
        self._words: set[str] = set()
        if isinstance(self._root, yaml.MappingNode):
            entries = [entry for section in _values(self._root, "keys") for entry in _entries(section)]
            self._named = {(name, secret) for name, entry in entries for secret in _secrets(entry)}
        else:
            text = _COMMENT.sub("", text)
            # A key may hold brackets and quotes, so the text is split in both ways.
            self._words = {*_WORD.findall(text), *text.replace(",", " ").split()}

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._named}

    def filter(self, keys: Mapping[str, KeyConfig]) -> dict[str, KeyConfig]:
        """Returns these keys without the secrets and hashes that the file no longer lists."""
        kept = {}
        for name, key in keys.items():
            plain, hashed = (
                tuple(each for each in values if (name, each) in self._named or each in self._words)
                for values in (key.key, key.hash)
            )
            if (plain, hashed) == (key.key, key.hash):
                kept[name] = key
            elif plain or hashed:
                kept[name] = key.model_copy(update={"key": plain, "hash": hashed})
        return kept

    def keys_file(self, folder: Path) -> Path | None:
        named = [node.value for node in _values(self._root, "keys-file") if isinstance(node, yaml.ScalarNode)]
        return folder / Path(named[-1]).expanduser() if named and named[-1] else None


def _entries(node: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return [(name.value, value) for name, value in pairs if isinstance(name, yaml.ScalarNode)]


def _values(node: yaml.Node | None, field: str) -> list[yaml.Node]:
    return [value for name, value in _entries(node) if dashed(name) == field]


def _secrets(entry: yaml.Node) -> Iterator[str]:
    for given in [*_values(entry, "key"), *_values(entry, "hash")] or [entry]:
        for node in given.value if isinstance(given, yaml.SequenceNode) else [given]:
            if isinstance(node, yaml.ScalarNode):
                yield node.value.strip()
