"""Runs the parser's core, which needs no engine."""

from serving.plugins.parsers.families import find_family
from serving.plugins.parsers.reply import ReplyParser
from testkit.tool_calls.examples import Reply
from testkit.tool_calls.formats import FORMATS


def parse_chunks(family, tools, chunks, **options):
    markup = FORMATS[family]
    options.setdefault("in_reasoning", "<think>" in markup.prompt)
    parser = ReplyParser(find_family(markup.tool_parser, markup.reasoning_parser), tools, **options)
    reasoning, content, calls = [], [], []
    for number, chunk in enumerate(chunks, 1):
        delta = parser.feed("".join(chunk), last=number == len(chunks))
        reasoning += delta.reasoning
        content += delta.content
        for call in delta.calls:
            if call.name is not None:
                calls.append((call.name, []))
            assert call.index == len(calls) - 1
            calls[-1][1].extend(call.arguments)
    return Reply("".join(reasoning), "".join(content), [(name, "".join(pieces)) for name, pieces in calls])


def parse_both_ways(family, tools, output, **options):
    whole = parse_chunks(family, tools, [output], **options)
    assert parse_chunks(family, tools, [*output, ""], **options) == whole
    return whole
