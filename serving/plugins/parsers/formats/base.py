"""What every format's reader has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from serving.plugins.parsers.cursor import Cursor, Mismatch, Read
from serving.plugins.parsers.output import Output
from serving.plugins.parsers.schema import Schema


class CallReader(ABC):
    triggers: ClassVar[tuple[str, ...]]  # the texts that a call can start with

    def __init__(self, cursor: Cursor, out: Output, tools: Mapping[str, Schema]) -> None:
        self.cursor = cursor
        self.out = out
        self.tools = tools
        self._names = sorted(tools, key=len, reverse=True)

    @abstractmethod
    def read_calls(self) -> Read[None]:
        """Read from a trigger to the end of its calls, or raise `Mismatch`."""

    def read_name(self) -> Read[str]:
        return self.cursor.expect(*self._names)

    def read_end_tag(self, tag: str) -> Read[None]:
        """Read the tag after complete arguments. The output may end instead."""
        if not (yield from self.cursor.token(tag)) and not (yield from self.cursor.lookahead(self.only_space_left())):
            raise Mismatch

    def only_space_left(self) -> Read[bool]:
        yield from self.cursor.skip_space()
        return (yield from self.cursor.at_end())
