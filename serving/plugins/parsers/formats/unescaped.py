"""Finds the end of a string in the formats that have no escapes.

A closing tag ends the string only if what follows continues the call, as the schema allows. Where a string may be
quoting a call, the parser waits for the end of the output and counts the calls that open and close in it.
"""

import bisect
import enum
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from serving.plugins.parsers.cursor import Mismatch, Read
from serving.plugins.parsers.formats.base import CallReader
from serving.plugins.parsers.output import to_json
from serving.plugins.parsers.schema import Schema


class Ending(enum.Enum):
    """Whether a closing tag ends the string."""

    NO = enum.auto()
    YES = enum.auto()
    UNSURE = enum.auto()


@dataclass
class Members:
    """An object or an array that is being read."""

    schema: Schema
    closer: str = ""
    keys: set[str] = field(default_factory=set)

    def takes(self, key: str) -> bool:
        return key not in self.keys and not self.schema.forbids(key)

    def add(self, key: str) -> str:
        """Return the JSON that comes before the key's value."""
        separator = ", " if self.keys else ""
        self.keys.add(key)
        return f"{separator}{to_json(key)}: "


class UnescapedReader(CallReader):
    # Matches where a call's arguments open, in the group `open`, and where they close.
    brackets: ClassVar[re.Pattern[str]]

    _unmatched: tuple[list[int], list[int]] | None = None

    @abstractmethod
    def read_head(self) -> Read[str]:
        """Read a call up to its arguments, and return the tool's name."""

    def read_string(self, closers: tuple[str, ...], ending: Callable[[], Read[Ending]]) -> Read[None]:
        """Read through the closing tag. `ending` judges a tag by reading what follows it."""
        cursor, start, quoted_calls = self.cursor, self.cursor.position, 0
        self.out.write('"')
        while closer := (yield from cursor.until(closers, self.out.write_characters)):
            for match in self.brackets.finditer(cursor.since(start)):
                quoted_calls = quoted_calls + 1 if match["open"] else max(quoted_calls - 1, 0)
            start = cursor.position
            yield from cursor.take(closer)
            if (yield from self.ends_value(closer, ending(), quoted_calls > 0)):
                return self.out.write('"')
            self.out.write_characters(closer)
        raise Mismatch

    def ends_value(self, closer: str, ending: Read[Ending], quotes_a_call: bool = False) -> Read[bool]:
        verdict = (yield from self.cursor.lookahead(ending)) or Ending.NO
        if verdict is Ending.UNSURE or (verdict is Ending.YES and quotes_a_call):
            return (yield from self.unmatched_closings(self.cursor.position - len(closer))) < 2
        return verdict is Ending.YES

    def ending_after_call(self, complete: bool) -> Read[Ending]:
        """Judge a tag that would also end the call. A turn's calls are normally the last that it has."""
        if complete and ((yield from self.only_space_left()) or (yield from self.cursor.lookahead(self.read_head()))):
            return Ending.YES
        return Ending.UNSURE

    def unmatched_closings(self, position: int) -> Read[int]:
        """Count the calls that close from `position` on, and did not open there. It waits for the end of the output."""
        if self._unmatched is None:
            yield from self.cursor.rest()
            here = self.cursor.position
            self.cursor.seek(0)
            matches = list(self.brackets.finditer((yield from self.cursor.rest())))
            self.cursor.seek(here)
            counts = [0]
            for match in reversed(matches):
                counts.append(max(counts[-1] - 1, 0) if match["open"] else counts[-1] + 1)
            self._unmatched = [match.start() for match in matches], counts[::-1]
        starts, counts = self._unmatched
        return counts[bisect.bisect_left(starts, position)]
