"""Records where the fake GPU returned a value that a real GPU might not, or did not support an operation."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

# Every instruction that was on the call stack when a simulated value was returned. Its line is slower to get.
# Keyed by id, because hashing a code object is slow. The values keep those ids from being reused.
_instructions: dict[tuple[int, int], CodeType] = {}
# Unsupported operations. vLLM catches some errors and falls back, so these count even if they never surface.
unsupported: list[str] = []


def record() -> None:
    """Records the caller's whole stack as dependent on a simulated value."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        _instructions[id(code), frame.f_lasti] = code
        frame = frame.f_back


def affected(code: CodeType, line: int) -> bool:
    """Whether this line was on the call stack when a simulated value was returned."""
    offsets = (offset for start, end, number in code.co_lines() if number == line for offset in range(start, end))
    return any((id(code), offset) in _instructions for offset in offsets)


def returning(value: object) -> Callable[..., object]:
    """Returns a function that records its call stack and returns `value`."""

    def fake(*_: object, **__: object) -> object:
        record()
        return value

    return fake


def reset() -> None:
    _instructions.clear()
    unsupported.clear()
