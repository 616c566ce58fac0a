"""Reads unified diffs and applies them without fuzz.

Done here and not by `git apply`, because upstream's image has no git and a series is applied in memory first.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from serving.errors import PatchError

_FILE_HEADER = re.compile(r"--- (?:a/(?P<old>.+)|/dev/null)\n\+\+\+ b/(?P<new>.+)\n")
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_PREAMBLE = ("diff --git ", "index ", "new file mode ")


class ConflictError(PatchError):
    """A hunk's lines are not in the file."""


@dataclass(frozen=True)
class Hunk:
    old_start: int
    new_start: int
    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass(frozen=True)
class FileDiff:
    path: str
    hunks: tuple[Hunk, ...]

    def reversed(self) -> "FileDiff":
        return FileDiff(self.path, tuple(Hunk(h.new_start, h.old_start, h.new, h.old) for h in self.hunks))

    def apply(self, text: str) -> str:
        """Return the patched text. Every line of a hunk must match. A hunk may move, if only one place matches."""
        lines = _lines(text)
        result: list[str] = []
        done = drift = 0
        for hunk in self.hunks:
            stated = hunk.old_start - 1 if hunk.old else hunk.old_start
            at = self._locate(lines, hunk, expected=stated + drift, earliest=done)
            result += [*lines[done:at], *hunk.new]
            done, drift = at + len(hunk.old), at - stated
        return "".join(result + lines[done:])

    def _locate(self, lines: list[str], hunk: Hunk, expected: int, earliest: int) -> int:
        size = len(hunk.old)
        if size == 0:
            places = [] if lines else [0]
        else:
            starts = (at for at in range(earliest, len(lines)) if lines[at] == hunk.old[0])
            places = [at for at in starts if tuple(lines[at : at + size]) == hunk.old]
        if expected in places:
            return expected
        if len(places) == 1:
            return places[0]
        problem = "matches several places" if places else "does not match"
        raise ConflictError(f"{self.path}: the hunk at line {hunk.old_start} {problem}")


def _lines(text: str) -> list[str]:
    # str.splitlines also breaks at form feeds and other characters that diff does not.
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def parse_diff(text: str) -> tuple[FileDiff, ...]:
    """Parse git's diff format, for changed and added text files."""
    lines = _lines(text)
    files = []
    at = 0
    while at < len(lines):
        if lines[at].startswith(_PREAMBLE) or not lines[at].strip():
            at += 1
            continue
        header = _FILE_HEADER.fullmatch("".join(lines[at : at + 2]))
        if not header or header["old"] not in (None, header["new"]):
            raise PatchError(f"expected a changed or added file at: {lines[at].strip()}")
        path = PurePosixPath(header["new"])
        if path.is_absolute() or ".." in path.parts:
            raise PatchError(f"{path} is outside the package")
        at += 2
        hunks = []
        while at < len(lines) and lines[at].startswith("@@"):
            hunk, at = _parse_hunk(lines, at)
            hunks.append(hunk)
        files.append(FileDiff(str(path), tuple(hunks)))
    return tuple(files)


def _parse_hunk(lines: list[str], at: int) -> tuple[Hunk, int]:
    header = _HUNK_HEADER.match(lines[at])
    if not header:
        raise PatchError(f"malformed hunk header: {lines[at].strip()}")
    old_start, old_size, new_start, new_size = (int(number or 1) for number in header.groups())
    old: list[str] = []
    new: list[str] = []
    at += 1
    while at < len(lines) and (len(old) < old_size or len(new) < new_size):
        # Editors strip the lone space that marks an empty context line.
        mark, line = (" ", "\n") if lines[at] == "\n" else (lines[at][0], lines[at][1:])
        if mark not in " +-":
            break
        at += 1
        if at < len(lines) and lines[at].startswith("\\"):
            line, at = line.removesuffix("\n"), at + 1
        if mark != "+":
            old.append(line)
        if mark != "-":
            new.append(line)
    if (len(old), len(new)) != (old_size, new_size):
        raise PatchError(f"the hunk {header[0]} does not have the lines that its header counts")
    return Hunk(old_start, new_start, tuple(old), tuple(new)), at
