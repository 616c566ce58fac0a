"""Carries a command line that was written for an older vLLM to a release that has dropped some of its options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from serving.catalog.flags import Flag, parse_flags
from serving.catalog.releases import dropped_options, vllm_release


class _LeftOutError(Exception):
    """The setting has no successor, and does not change any answer."""


@dataclass
class Translation:
    """`untranslated` maps each option that has no successor to the newest release that takes it."""

    vllm: str
    words: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    untranslated: dict[str, str] = field(default_factory=dict)

    def add(self, flag: Flag) -> None:
        name, changes_before = ".".join((flag.name, *flag.keys)), len(self.changes)
        try:
            successor = self._successor(name)
            values = [self._word(name, word) for word in flag.values]
        except _LeftOutError:
            return
        if len(self.changes) == changes_before:
            self.words += flag.typed
            return
        head = f"--{'no-' if flag.typed[0].replace('_', '-').startswith('--no-') else ''}{successor}"
        self.words += [head, *values]

    def _word(self, name: str, word: str) -> str:
        try:
            value = json.loads(word) if word.lstrip().startswith("{") else word
        except ValueError:
            return word  # vLLM's parser will say what is wrong
        carried = self._value(name, value)
        return carried if isinstance(carried, str) else json.dumps(carried)

    def _value(self, name: str, value: JsonValue) -> JsonValue:
        if isinstance(value, str):
            return self._successor(f"{name}={value}").partition("=")[2]
        if not isinstance(value, dict):
            return value
        carried = {}
        for key, inner in value.items():
            try:
                successor = self._successor(f"{name}.{key}").removeprefix(f"{name}.")
                carried[successor] = self._value(f"{name}.{key}", inner)
            except _LeftOutError:
                continue
        return carried

    def _successor(self, setting: str) -> str:
        # vLLM takes either spelling in names, and in the names of backends.
        dropped = dropped_options(self.vllm)
        known = next((name for name in dropped if name.replace("_", "-") == setting.replace("_", "-")), None)
        if known is None:
            return setting
        translations = vllm_release(self.vllm).translations
        if known not in translations:
            self.untranslated[f"--{known}"] = dropped[known]
            return setting
        successor = translations[known]
        self.changes.append(f"--{known} becomes --{successor}" if successor else f"--{known} is left out")
        if successor is None:
            raise _LeftOutError
        return successor


def translate(words: Sequence[str], vllm: str) -> Translation:
    translation = Translation(vllm)
    for flag in parse_flags(words):
        translation.add(flag)
    return translation
