"""A record of where the stand-ins gave an answer that a real GPU would not, or could give none."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

# Every line that was waiting for such an answer, however far down the call it was given.
# Keyed by id, because hashing a code object is slow. The values keep those ids from being reused.
_lines: dict[tuple[int, int], CodeType] = {}
# vLLM catches some errors and goes on another way, so a gap counts even if it never comes to light.
gaps: list[str] = []


def note() -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        _lines[id(code), frame.f_lineno] = code
        frame = frame.f_back


def affected(code: CodeType, line: int) -> bool:
    """Whether this line was on the call stack when a simulated value was returned."""
    return (id(code), line) in _lines


def answer(value: object) -> Callable[..., object]:
    def give(*_: object, **__: object) -> object:
        note()
        return value

    return give


def forget() -> None:
    _lines.clear()
    gaps.clear()
