"""Edits to a checkpoint's files, as proposed by remedies."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

SHARDS = "*.safetensors"


@dataclass(frozen=True, kw_only=True)
class Edit:
    """One edit. The field names appear in the JSON report.

    In a JSON file, `keys` is the path to a value. If `add` or `remove` is set, the value is a list that gains or loses
    those entries. Otherwise it is set to `value`. In the shards, `rename` is the old and the new part of the tensor
    names.
    """

    checkpoint: str
    file: str
    keys: tuple[str, ...] = ()
    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    value: Any = None
    rename: tuple[str, str] | None = None

    def __str__(self) -> str:
        if self.rename:
            old, new = map(json.dumps, self.rename)
            return f"In the name of each tensor, replace {old} with {new}"
        steps = [
            f"{verb} {', '.join(map(json.dumps, entries))}"
            for verb, entries in (("remove", self.remove), ("add", self.add))
            if entries
        ]
        *outer, last = self.keys
        if steps:
            return f"In {self.file}, in the list {'.'.join(self.keys)}, {' and '.join(steps)}"
        return f"In {self.file}{', in ' + '.'.join(outer) if outer else ''}, set {json.dumps({last: self.value})[1:-1]}"


def merge_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    """Merges edits that have the same target."""
    by_target: dict[object, Edit] = {}
    for edit in edits:
        target = (edit.checkpoint, edit.file, edit.keys, edit.rename)
        if before := by_target.get(target):
            add = [entry for entry in (*before.add, *edit.add) if entry not in edit.remove]
            remove = [entry for entry in (*before.remove, *edit.remove) if entry not in before.add]
            edit = replace(edit, add=tuple(dict.fromkeys(add)), remove=tuple(remove))
        by_target[target] = edit
    return tuple(by_target.values())


def renamed(name: str, old: str, new: str) -> str:
    """Replaces the first `old` that starts at a dot-separated component of `name`."""
    return f".{name}".replace(f".{old}", f".{new}", 1)[1:]
