"""A record of where the stand-ins gave an answer that a real GPU would not, or could give none."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

# Every line that was waiting for such an answer, however far down the call it was given.
lines: set[tuple[CodeType, int]] = set()
# vLLM catches some errors and goes on another way, so a gap counts even if it never comes to light.
gaps: list[str] = []


def note() -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        lines.add((frame.f_code, frame.f_lineno))
        frame = frame.f_back


def answer(value: object) -> Callable[..., object]:
    def give(*_: object, **__: object) -> object:
        note()
        return value

    return give


def forget() -> None:
    lines.clear()
    gaps.clear()
