"""Records where the fake GPU returned a value that a real GPU might not, or did not support an operation."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

# Every line that was on the call stack when a simulated value was returned.
# Keyed by id, because hashing a code object is slow. The values keep those ids from being reused.
_lines: dict[tuple[int, int], CodeType] = {}
# Unsupported operations. vLLM catches some errors and falls back, so these count even if they never surface.
unsupported: list[str] = []


def record() -> None:
    """Records the caller's whole stack as dependent on a simulated value."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        _lines[id(code), frame.f_lineno] = code
        frame = frame.f_back


def affected(code: CodeType, line: int) -> bool:
    """Whether this line was on the call stack when a simulated value was returned."""
    return (id(code), line) in _lines


def returning(value: object) -> Callable[..., object]:
    """Returns a function that records its call stack and returns `value`."""

    def fake(*_: object, **__: object) -> object:
        record()
        return value

    return fake


def reset() -> None:
    _lines.clear()
    unsupported.clear()
