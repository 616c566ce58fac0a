"""Gemma's calls: `<|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:[1,true]}<tool_call|>`."""

import re

from serving.plugins.parsers.cursor import Mismatch, Read
from serving.plugins.parsers.formats.unescaped import Ending, Members, UnescapedReader
from serving.plugins.parsers.literals import MAX_DEPTH, load_value, read_value, scalar
from serving.plugins.parsers.output import to_json
from serving.plugins.parsers.schema import Schema

QUOTE = '<|"|>'

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BARE_KEY = re.compile(r"[^:,{}<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\])<]*")


class GemmaReader(UnescapedReader):
    triggers = ("<|tool_call>",)
    brackets = re.compile(r"(?P<open><\|tool_call>(?:call)?:[^<{(]*[{(])|[})]\s*<tool_call\|>")

    def read_head(self) -> Read[str]:
        yield from self.cursor.expect("<|tool_call>")
        yield from self.cursor.expect("call:", ":")
        name = yield from self.read_name()
        if not (yield from self.cursor.peek("{", "(")):
            raise Mismatch
        return name

    def read_calls(self) -> Read[None]:
        name = yield from self.read_head()
        self.out.begin_call(name)
        opener = yield from self.cursor.take("{", "(")
        yield from self._read_members([Members(self.tools[name], _CLOSERS[opener])])
        yield from self.read_end_tag("<tool_call|>")

    def _read_members(self, stack: list[Members]) -> Read[None]:
        """Read the innermost of the open objects and arrays, from after its opening bracket."""
        cursor, members, count = self.cursor, stack[-1], 0
        is_array = members.closer == "]"
        self.out.write("[" if is_array else "{")
        while not (yield from cursor.token(members.closer)):
            if is_array:
                self.out.write(", " if count else "")
                schema = members.schema.item(count)
            else:
                key = yield from self._read_key(members.schema)
                self.out.write(members.add(key))
                schema = members.schema.property(key)
            yield from self._read_value(schema, stack)
            if (yield from cursor.expect(",", members.closer)) != ",":
                break
            count += 1
        self.out.write("]" if is_array else "}")

    def _read_key(self, schema: Schema) -> Read[str]:
        cursor = self.cursor
        if declared := (yield from cursor.token(*(f"{key}:" for key in schema.keys))):
            return declared[:-1]
        if (yield from cursor.lookahead(self._read_json_key())) is not None:
            return (yield from self._read_json_key())
        if (yield from cursor.token(QUOTE)):
            start = cursor.position
            yield from cursor.until((QUOTE,))
            key = cursor.since(start)
            yield from cursor.expect(QUOTE)
        elif not (key := (yield from cursor.span(_BARE_KEY)).strip()):
            raise Mismatch
        elif key.strip("\"'") in schema.keys:
            key = key.strip("\"'")
        yield from cursor.expect(":")
        return key

    def _read_json_key(self) -> Read[str]:
        """The template writes no space after a colon, so quotes before one are not part of the key."""
        yield from self.cursor.skip_space()
        if not (yield from self.cursor.peek('"')):
            raise Mismatch
        key: str = yield from load_value(self.cursor)
        yield from self.cursor.expect(": ")
        return key

    def _read_value(self, schema: Schema, stack: list[Members]) -> Read[None]:
        cursor = self.cursor
        if len(stack) > MAX_DEPTH:
            raise Mismatch
        yield from cursor.skip_space()
        opener = yield from cursor.take(QUOTE, "{", "[")
        if opener == QUOTE:
            yield from self.read_string((QUOTE,), lambda: self._ending(stack))
        elif opener:
            yield from self._read_members([*stack, Members(schema, _CLOSERS[opener])])
        elif (yield from cursor.peek('"', "'")):
            yield from read_value(cursor, self.out)
        elif word := (yield from cursor.span(_BARE_VALUE)).strip():
            self.out.write(scalar(word) or to_json(word))
        else:
            raise Mismatch

    def _ending(self, stack: list[Members]) -> Read[Ending]:
        cursor, complete = self.cursor, True
        for members in reversed(stack):
            has_comma = yield from cursor.token(",")
            if not (yield from cursor.token(members.closer)):
                if not has_comma or not (yield from self._member_follows(members)):
                    return Ending.NO
                return Ending.YES if complete else Ending.UNSURE
            if members.closer != "]" and members.schema.lacks_required(members.keys):
                complete = False
        yield from self.read_end_tag("<tool_call|>")
        return (yield from self.ending_after_call(complete))

    def _member_follows(self, members: Members) -> Read[bool]:
        cursor = self.cursor
        if members.closer != "]":
            key = yield from self._read_key(members.schema)
            if key in members.schema.keys or not members.takes(key):
                return members.takes(key)
        if (yield from cursor.token(QUOTE, "{", "[", '"')):
            return True
        word = yield from cursor.span(_BARE_VALUE)
        return bool(scalar(word.strip()) and (yield from cursor.peek(",", members.closer)))
