"""A patch series: the order file, and each patch's header and diff."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from serving.errors import PatchError
from serving.patching.diffs import FileDiff, parse_diff

HEADER_FIELDS = ("Symptom", "Cause", "Upstream", "Probe", "Drop-when")
SERIES_FILE = "series"
# Nothing is recompiled, so a patch can change only what Python reads at run time.
SOURCE_SUFFIXES = (".py", ".yaml")

_FIELD = re.compile(r"^([A-Z][a-z-]+):(.*(?:\n[ \t]+.+)*)", re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    """`message` is the text before the diff: a subject line, an empty line, then the header fields."""

    name: str
    message: str
    files: tuple[FileDiff, ...]

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def fields(self) -> dict[str, str]:
        return {name: " ".join(value.split()) for name, value in _FIELD.findall(self.message.partition("\n")[2])}

    @property
    def probes(self) -> list[str]:
        return self.fields.get("Probe", "").replace(",", " ").split()


def read_patch(path: Path) -> Patch:
    message, marker, diff = path.read_text(encoding="utf-8").partition("\ndiff --git ")
    if not marker:
        raise PatchError(f"{path} has no 'diff --git' line after its header.")
    try:
        return Patch(path.stem, message.strip(), parse_diff(marker + diff))
    except PatchError as error:
        raise PatchError(f"{path}: {error}.") from None


def listed_files(folder: Path) -> list[str]:
    order = folder / SERIES_FILE
    if not order.is_file():
        raise PatchError(f"{order} is missing.")
    return [name for line in order.read_text(encoding="utf-8").splitlines() if (name := line.partition("#")[0].strip())]


def read_series(folder: Path) -> list[Patch]:
    names = listed_files(folder)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise PatchError(f"{folder / SERIES_FILE} lists {', '.join(missing)}, which is missing.")
    return [read_patch(folder / name) for name in names]


def series_problems(folder: Path, known_probes: Collection[str]) -> list[str]:
    """Return the lint errors of a series. Needs no engine."""
    names = listed_files(folder)
    present = {path.name for path in folder.iterdir()} - {SERIES_FILE}
    problems = [f"{name} is not listed in {SERIES_FILE}" for name in sorted(present - set(names))]
    problems += [f"{name} is listed but missing" for name in names if name not in present]
    problems += [f"{name} is listed twice" for name in sorted(set(names)) if names.count(name) > 1]
    for name in sorted(present & set(names)):
        patch = read_patch(folder / name)
        problems += [f"{name} has no '{field}:' field" for field in HEADER_FIELDS if not patch.fields.get(field)]
        problems += [f"{name} names no known probe: '{probe}'" for probe in patch.probes if probe not in known_probes]
        compiled = [diff.path for diff in patch.files if not diff.path.endswith(SOURCE_SUFFIXES)]
        problems += [f"{name} changes {path}, which is not Python source" for path in compiled]
    return problems
