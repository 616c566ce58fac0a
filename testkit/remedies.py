"""Applies the remedy in a report's text, as a user would. It shares no code with the check's own remedy search."""

import json
import re
import shlex
import struct
from pathlib import Path

from serving.preflight.terminal import render

_STEPS = re.compile(r"^  This passes the check:\n((?:    .*\n)+)", re.MULTILINE)
_QUOTED = r'"(?:[^"\\]|\\.)*"'


def printed_steps(report):
    return [line.strip() for steps in _STEPS.findall(render(report)) for line in steps.splitlines()]


def apply_steps(steps, folder, copy):
    """Applies the edits to a copy of the folder. Returns the arguments of the command in the steps, if any."""
    command = None
    copy.mkdir(parents=True)
    for path in Path(folder).iterdir() if any(step.startswith("In ") for step in steps) else ():
        (copy / path.name).symlink_to(path)
    for step in steps:
        if found := re.fullmatch(rf"In the name of each tensor, replace ({_QUOTED}) with ({_QUOTED})", step):
            _rename(copy, *map(json.loads, found.groups()))
        elif found := re.fullmatch(r"In (\S+), (?:in (?:the list )?(\S+), )?((?:add|remove|set) .*)", step):
            _edit(copy / found[1], found[2].split(".") if found[2] else [], found[3])
        else:
            command = shlex.split(step)
    return command


def _replace(path, content, size=None):
    path.unlink()
    with path.open("wb") as file:
        file.write(content)
        file.truncate(size)


def _edit(path, keys, action):
    place = settings = json.loads(path.read_text())
    is_set = action.startswith("set ")
    for key in keys:
        place = place.setdefault(key, {} if is_set or key is not keys[-1] else [])
    if is_set:
        place |= json.loads(f"{{{action.removeprefix('set ')}}}")
    for verb, listed in re.findall(rf"(?:^| and )(add|remove) ((?:{_QUOTED}(?:, )?)+)", "" if is_set else action):
        for entry in json.loads(f"[{listed}]"):
            (place.append if verb == "add" else place.remove)(entry)
    _replace(path, json.dumps(settings).encode())


def _rename(folder, old, new):
    def renamed(entries):
        return {name.replace(old, new, 1): entry for name, entry in entries.items()}

    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file:
            [length] = struct.unpack("<Q", file.read(8))
            text = json.dumps(renamed(json.loads(file.read(length)))).encode()
        _replace(shard, struct.pack("<Q", len(text)) + text, shard.stat().st_size - length + len(text))
    for path in folder.glob("*.index.json"):
        index = json.loads(path.read_text())
        _replace(path, json.dumps(index | {"weight_map": renamed(index["weight_map"])}).encode())
