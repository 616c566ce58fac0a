"""Reads text that arrives in chunks.

Each read is a generator that yields until it has enough text to decide, so no result depends on the chunks.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Read = Generator[None, None, _T]

_SPACE = re.compile(r"[ \t\r\n]*")


class Mismatch(Exception):
    """The text is not what the reader expects."""


@functools.cache
def _stop_patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for the stops, and one that also finds the start of a stop at the end of the text."""
    complete = "|".join(re.escape(stop) for stop in sorted(stops, key=len, reverse=True))
    starts = sorted({stop[:length] for stop in stops for length in range(1, len(stop))})
    return re.compile(complete), re.compile("".join(rf"{re.escape(start)}\Z()|" for start in starts) + complete)


class Cursor:
    def __init__(self) -> None:
        self.closed = False
        self._all = io.StringIO(newline="")
        # Reads use a window that starts at `_base`, so that a new chunk never copies text that is already read.
        self._window = ""
        self._base = 0
        self._at = 0

    @property
    def position(self) -> int:
        return self._base + self._at

    def append(self, text: str) -> None:
        self._all.seek(0, io.SEEK_END)
        self._all.write(text)
        self._base += self._at
        self._window, self._at = self._window[self._at :] + text, 0

    def seek(self, position: int) -> None:
        if position < self._base:
            self._all.seek(position)
            self._window, self._base = self._all.read(), position
        self._at = position - self._base

    def since(self, position: int) -> str:
        self._all.seek(position)
        return self._all.read(self.position - position)

    def peek(self, *options: str) -> Read[str]:
        """Return the first option that comes next, or an empty string."""
        for option in options:
            while not self._window.startswith(option, self._at):
                if self.closed or not option.startswith(self._window[self._at : self._at + len(option)]):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Read[str]:
        option = yield from self.peek(*options)
        self._at += len(option)
        return option

    def token(self, *options: str) -> Read[str]:
        """Like `take`, after any whitespace. The whitespace stays unread if no option follows it."""
        start = self.position
        yield from self.skip_space()
        if not (option := (yield from self.take(*options))):
            self.seek(start)
        return option

    def expect(self, *options: str) -> Read[str]:
        if not (option := (yield from self.token(*options))):
            raise Mismatch
        return option

    def characters(self, count: int) -> Read[str]:
        """Read `count` characters, or fewer at the end of the output."""
        while len(self._window) - self._at < count and not self.closed:
            yield
        text = self._window[self._at : self._at + count]
        self._at += len(text)
        return text

    def at_end(self) -> Read[bool]:
        while self._at == len(self._window) and not self.closed:
            yield
        return self._at == len(self._window)

    def span(self, run: re.Pattern[str]) -> Read[str]:
        """Read the longest match of `run`, which is a character class and a star."""
        pieces = []
        while True:
            match = run.match(self._window, self._at)
            assert match
            pieces.append(match[0])
            self._at = match.end()
            if self._at < len(self._window) or self.closed:
                return "".join(pieces)
            yield

    def skip_space(self) -> Read[str]:
        return self.span(_SPACE)

    def until(self, stops: tuple[str, ...], emit: Callable[[str], object] = len) -> Read[str]:
        """Pass text to `emit` up to the next stop. Return that stop unread, or an empty string at the end."""
        complete, with_partial = _stop_patterns(stops)
        while True:
            match = (complete if self.closed else with_partial).search(self._window, self._at)
            start, self._at = self._at, match.start() if match else len(self._window)
            if self._at > start:
                emit(self._window[start : self._at])
            if match and not match.lastindex:
                return match[0]
            if self.closed:
                return ""
            yield

    def rest(self) -> Read[str]:
        """Wait for the end of the output, and return all that is unread without moving."""
        start = self.position
        while not self.closed:
            self._at = len(self._window)
            yield
        self.seek(start)
        return self._window[self._at :]

    def lookahead(self, read: Read[_T]) -> Read[_T | None]:
        """Return the result of `read`, or None if it does not match, without moving."""
        start = self.position
        try:
            result = yield from read
        except Mismatch:
            result = None
        self.seek(start)
        return result
