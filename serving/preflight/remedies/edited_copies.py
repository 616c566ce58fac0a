"""Applies edits to a temporary copy of a checkpoint. The original is never modified."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.edits import Edit, renamed


def write_copy(checkpoint: Checkpoint, edits: Iterable[Edit], folder: Path) -> Checkpoint:
    """Writes the edited checkpoint to `folder`. Unchanged files are symlinked."""
    copy = replace(checkpoint, folder=folder)
    folder.mkdir(parents=True)
    for path in checkpoint.folder.iterdir():
        (folder / path.name).symlink_to(path.absolute())
    for edit in edits:
        if edit.rename:
            _rename_tensors(copy, *edit.rename)
        else:
            _edit_json(folder / edit.file, edit)
    copy.read_config()
    return copy


def _rewrite(path: Path, content: bytes) -> None:
    path.unlink()  # writing through the symlink would modify the original
    path.write_bytes(content)


def _edit_json(path: Path, edit: Edit) -> None:
    settings = parent = json.loads(path.read_bytes())
    *outer, last = edit.keys
    for key in outer:
        parent[key] = parent.get(key) or {}
        parent = parent[key]
    if edit.add or edit.remove:
        parent[last] = [*(entry for entry in parent.get(last) or () if entry not in edit.remove), *edit.add]
    else:
        parent[last] = edit.value
    _rewrite(path, json.dumps(settings).encode())


def _rename_tensors(copy: Checkpoint, old: str, new: str) -> None:
    def with_new_names(named: dict[str, Any]) -> dict[str, Any]:
        return {renamed(name, old, new): entry for name, entry in named.items()}

    copy.tensors = with_new_names(copy.tensors)
    for path in (copy.folder / shard for shard in copy.shards if "/" not in shard):
        with path.open("rb") as file:
            header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
        text = msgspec.json.encode(with_new_names(header))
        _rewrite(path, len(text).to_bytes(8, "little") + text)
    for path in copy.folder.glob("*.safetensors.index.json"):
        index = json.loads(path.read_bytes())
        _rewrite(path, json.dumps(index | {"weight_map": with_new_names(index["weight_map"])}).encode())
