"""GLM's and Nemotron's calls. Each argument has its own tags, and only the schema tells a string from other types."""

import re
from abc import abstractmethod
from typing import ClassVar

from serving.plugins.parsers.cursor import Mismatch, Read
from serving.plugins.parsers.formats.unescaped import Ending, Members, UnescapedReader
from serving.plugins.parsers.literals import QUOTES, loads, read_json
from serving.plugins.parsers.schema import Schema

_CONTAINERS = {"{": "object", "[": "array"}


class XmlReader(UnescapedReader):
    key_tags: ClassVar[tuple[str, str]]
    value_closers: ClassVar[tuple[str, ...]]
    python_constants: ClassVar[tuple[str, ...]] = ()  # those that the template writes in place of JSON's

    @abstractmethod
    def read_value_opener(self) -> Read[object]: ...

    @abstractmethod
    def read_tail(self) -> Read[object]:
        """Read what closes a call."""

    def read_calls(self) -> Read[None]:
        name = yield from self.read_head()
        arguments = Members(self.tools[name])
        self.out.begin_call(name)
        self.out.write("{")
        while (key := (yield from self._read_key(arguments.schema))) is not None:
            self.out.write(arguments.add(key))
            schema, start = arguments.schema.property(key), self.cursor.position
            try:
                self.out.write((yield from self._read_literal(schema, arguments)))
            except Mismatch:
                self.cursor.seek(start)
                yield from self.read_string(self.value_closers, lambda: self._ending(arguments))
        yield from self.read_tail()
        self.out.write("}")

    def _read_key(self, schema: Schema) -> Read[str | None]:
        cursor, (opener, closer) = self.cursor, self.key_tags
        if not (yield from cursor.token(opener)):
            return None
        if declared := (yield from cursor.take(*(key + closer for key in schema.keys))):
            key = declared.removesuffix(closer)
        else:
            start = cursor.position
            yield from cursor.until((closer, opener, *self.value_closers))
            key = cursor.since(start)
            key = key.strip() if key.strip() in schema.keys else key
            yield from cursor.expect(closer)
        yield from self.read_value_opener()
        return key

    def _read_literal(self, schema: Schema, arguments: Members) -> Read[str]:
        """Read a value that is not a string, through its closing tag."""
        cursor, start = self.cursor, self.cursor.position
        may_be_string = "string" in schema.types
        if schema.types == {"string"}:
            raise Mismatch
        yield from cursor.skip_space()
        first = yield from cursor.peek(*QUOTES, *_CONTAINERS)
        if first in QUOTES or (first and may_be_string and _CONTAINERS[first] not in schema.types):
            raise Mismatch
        json_text = yield from read_json(cursor)
        if not may_be_string:
            yield from cursor.expect(self.value_closers[-1])
            return json_text
        # Anything but the template's own spelling of a value that the schema admits is a string.
        written = cursor.since(start)
        value = loads(json_text if written in self.python_constants else written)
        if written[0].isspace() or not schema.admits(value):
            raise Mismatch
        closer = yield from cursor.take(*self.value_closers)
        if not closer or not (yield from self.ends_value(closer, self._ending(arguments))):
            raise Mismatch
        return json_text

    def _ending(self, arguments: Members) -> Read[Ending]:
        if (key := (yield from self._read_key(arguments.schema))) is not None:
            return Ending.YES if arguments.takes(key) else Ending.NO
        yield from self.read_tail()
        return (yield from self.ending_after_call(not arguments.schema.lacks_required(arguments.keys)))


class GlmReader(XmlReader):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`"""

    triggers = ("<tool_call>",)
    brackets = re.compile(
        r"(?P<open><tool_call>[^<]+<arg_key>[^<]*</arg_key>\s*<arg_value>)|</arg_value>\s*</tool_call>"
    )
    key_tags = ("<arg_key>", "</arg_key>")
    value_closers = ("</arg_value>",)

    def read_head(self) -> Read[str]:
        yield from self.cursor.expect("<tool_call>")
        name = yield from self.read_name()
        if not (yield from self.cursor.lookahead(self.cursor.token("<arg_key>", "</tool_call>"))):
            raise Mismatch
        return name

    def read_value_opener(self) -> Read[object]:
        return self.cursor.expect("<arg_value>")

    def read_tail(self) -> Read[object]:
        return self.cursor.expect("</tool_call>")


class NemotronReader(XmlReader):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with a tag on each line."""

    triggers = ("<tool_call>", "<function=")
    brackets = re.compile(r"(?P<open><function=[^<>]*>\s*<parameter=)|</parameter>\s*</(?:function|tool_call)>")
    key_tags = ("<parameter=", ">")
    value_closers = ("\n</parameter>", "</parameter>")
    python_constants = ("True", "False", "None")

    def read_head(self) -> Read[str]:
        yield from self.cursor.token("<tool_call>")
        yield from self.cursor.expect("<function=")
        name = yield from self.read_name()
        yield from self.cursor.expect(">")
        return name

    def read_value_opener(self) -> Read[object]:
        return self.cursor.take("\n")

    def read_tail(self) -> Read[object]:
        """Models sometimes leave out one of the two tags."""
        if (yield from self.cursor.expect("</function>", "</tool_call>")) == "</function>":
            yield from self.cursor.token("</tool_call>")
        return None
