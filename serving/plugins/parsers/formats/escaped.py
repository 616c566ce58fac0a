"""Hermes's and Llama's calls, whose values are JSON or Python literals."""

from serving.plugins.parsers.cursor import Mismatch, Read
from serving.plugins.parsers.formats.base import CallReader
from serving.plugins.parsers.literals import load_value, loads, read_json, read_members

_FIELDS = ("name", "arguments", "parameters", "type")
_QUOTED_FIELDS = tuple(f"{quote}{name}{quote}" for name in _FIELDS for quote in "\"'")


class _JsonReader(CallReader):
    def read_json_call(self, default_arguments: str | None = None) -> Read[None]:
        """Read `{"name": NAME, "arguments": {...}}`, in any order. Llama says `parameters`, and may add a `type`."""
        cursor, name, arguments, streamed = self.cursor, None, None, False
        yield from cursor.expect("{")
        separator = ","
        while separator == ",":
            field = (yield from cursor.expect(*_QUOTED_FIELDS))[1:-1]
            yield from cursor.expect(":")
            if field == "type":
                yield from cursor.expect('"function"', "'function'")
            elif field == "name":
                if name or not isinstance(name := (yield from load_value(cursor)), str) or name not in self.tools:
                    raise Mismatch
            elif streamed or arguments:
                raise Mismatch
            elif name and (yield from cursor.token("{")):
                self.out.begin_call(name)
                yield from read_members(cursor, self.out, "}", keyed=True)
                streamed = True
            else:
                arguments = yield from self._read_held_arguments()
            separator = yield from cursor.expect(",", "}")
        if not streamed:
            if not name or not (arguments := arguments or default_arguments):
                raise Mismatch
            self.out.begin_call(name)
            self.out.write(arguments)

    def _read_held_arguments(self) -> Read[str]:
        """Read an object, or a string that holds one as in OpenAI's API."""
        json_text = yield from read_json(self.cursor)
        if json_text.startswith('"'):
            json_text = loads(json_text)
        if not isinstance(loads(json_text), dict):
            raise Mismatch
        return json_text


class HermesReader(_JsonReader):
    """`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`"""

    triggers = ("<tool_call>",)

    def read_calls(self) -> Read[None]:
        yield from self.cursor.expect("<tool_call>")
        yield from self.read_json_call(default_arguments="{}")
        yield from self.read_end_tag("</tool_call>")


class LlamaReader(_JsonReader):
    """`[NAME(KEY=VALUE), NAME()]`, or a JSON call alone or in such a list."""

    triggers = ("[", "{")

    def read_calls(self) -> Read[None]:
        cursor = self.cursor
        if not (yield from cursor.take("[")):
            return (yield from self.read_json_call())
        while True:
            yield from cursor.skip_space()
            if (yield from cursor.peek("{")):
                yield from self.read_json_call()
            else:
                name = yield from self.read_name()
                yield from cursor.expect("(")
                self.out.begin_call(name)
                yield from read_members(cursor, self.out, ")", keyed=True)
            if (yield from cursor.expect(",", "]")) == "]" or (yield from cursor.token("]")):
                return None
