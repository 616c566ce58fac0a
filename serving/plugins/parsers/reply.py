"""Parses one reply. A whole reply is a stream of one chunk."""

from collections.abc import Mapping
from typing import Any

from serving.plugins.parsers.cursor import Cursor, Mismatch, Read
from serving.plugins.parsers.families import Family, Thinking
from serving.plugins.parsers.formats.unescaped import UnescapedReader
from serving.plugins.parsers.output import Delta, Output
from serving.plugins.parsers.schema import Schema


class ReplyParser:
    def __init__(
        self, family: Family, tools: Mapping[str, Any], *, in_reasoning: bool = False, max_calls: int | None = None
    ) -> None:
        """`tools` has each tool's parameters by its name. `in_reasoning` says whether the prompt ends in reasoning."""
        self._family = family
        self._cursor = Cursor()
        self.output = Output(self._cursor, max_calls)
        self.call_ended_reasoning = False
        self._reader = family.reader(self._cursor, self.output, {name: Schema(tools[name]) for name in tools})
        self._triggers = self._reader.triggers if tools else ()
        self._steps = self._read_reply(in_reasoning)

    def feed(self, text: str, *, last: bool = False) -> Delta:
        self._cursor.append(text)
        self._cursor.closed = last
        next(self._steps, None)
        return self.output.drain()

    def _read_reply(self, in_reasoning: bool) -> Read[None]:
        if thinking := self._family.thinking:
            if (yield from self._cursor.token(*thinking.openers)) or in_reasoning:
                yield from self._read_reasoning(thinking)
            else:
                yield from self._cursor.token(thinking.tags[1])  # the model may close empty reasoning again
        yield from self._read_content()
        self.output.finish()

    def _read_content(self) -> Read[None]:
        cursor, family, thinking = self._cursor, self._family, self._family.thinking
        openers = thinking.openers if thinking and thinking.opened_by_model else ()
        wrapper = family.wrapper or ()
        stops, wrapped = self._triggers + openers + wrapper + family.stop_tokens, False
        while stop := (yield from cursor.until(stops, self.output.content)):
            if stop in self._triggers and (yield from self._read_calls()):
                continue
            is_first = cursor.position == 0
            yield from cursor.take(stop)
            if thinking and stop in openers:
                yield from self._read_reasoning(thinking)
            elif stop in wrapper[:1] and (is_first or (yield from cursor.peek(*self._triggers))):
                wrapped = True
            elif stop in wrapper[1:] and wrapped:
                wrapped = False
            elif stop not in family.stop_tokens or not (yield from cursor.at_end()):
                self.output.content(stop)

    def _read_calls(self) -> Read[bool]:
        """Return whether any text became a call. The cursor is left at the first text that did not."""
        start = self._cursor.position
        try:
            yield from self._reader.read_calls()
        except Mismatch:
            self.output.discard_held_calls()
            self._cursor.seek(max(start, self.output.sent_to))
        else:
            self.output.send_calls()
        return self._cursor.position > start

    def _read_reasoning(self, thinking: Thinking) -> Read[None]:
        """A call ends the reasoning only if no closing tag follows it. Otherwise the model was drafting it."""
        cursor, never_closes = self._cursor, False
        while stop := (yield from cursor.until(thinking.closers + self._triggers, self.output.reasoning)):
            start = cursor.position
            if stop in thinking.closers:
                yield from cursor.take(stop)
                return
            assert isinstance(self._reader, UnescapedReader)
            if not never_closes and (yield from cursor.lookahead(self._reader.read_head())):
                if (yield from self._skip_to_closer(thinking, self._reader)):
                    self.output.reasoning(cursor.since(start))
                    continue
                never_closes = True
                cursor.seek(start)
            if never_closes and (yield from self._read_calls()):
                self.call_ended_reasoning = True
                return
            self.output.reasoning((yield from cursor.take(stop)))

    def _skip_to_closer(self, thinking: Thinking, reader: UnescapedReader) -> Read[bool]:
        """Move to the next closing tag, and return whether there is one outside a call's arguments."""
        start = self._cursor.position
        if not (yield from self._cursor.until(thinking.closers)):
            return False
        brackets = list(reader.brackets.finditer(self._cursor.since(start)))
        in_arguments = bool(brackets and brackets[-1]["open"])
        return not (in_arguments and (yield from reader.unmatched_closings(self._cursor.position)))
