"""Extracts progress and errors from an engine's log."""

import re
from collections.abc import Sequence

from serving.engine.processes import ProcessGroup

PROGRESS_SECONDS = 15

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) *)*((?P<level>[A-Z]+) [\d-]+ [\d:]+ \[\S+\] ?)?")
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception)(:|$)")
_SUMMARY_WIDTH = 110


def _messages(lines: Sequence[str], levels: tuple[str | None, ...]) -> list[str]:
    plain = (_COLOUR.sub("", line) for line in lines)
    matches = ((line, _PREFIX.match(line)) for line in plain)
    return [line[match.end() :] for line, match in matches if match and match["level"] in levels]


def latest_activity(lines: Sequence[str]) -> str:
    last = next((text.strip() for text in reversed(_messages(lines, ("INFO", None))) if text.strip()), "starting")
    return last if len(last) <= _SUMMARY_WIDTH else last[: _SUMMARY_WIDTH - 3] + "..."


def first_error(lines: Sequence[str]) -> str | None:
    """Return the first exception, which is the root cause. The log ends with only the API server's generic error."""
    return next((text for text in _messages(lines, ("ERROR", None)) if _EXCEPTION.match(text)), None)


def describe_failure(event: str, process: ProcessGroup) -> str:
    """Return `event`, followed by the end of the process's log, its first error and the log's path."""
    lines = [f"{event}. The end of its log:", process.log_tail()]
    if cause := first_error(process.log_lines()):
        lines.append(f"The first error there: {cause}")
    return "\n".join([*lines, f"The whole log: {process.log}"])
