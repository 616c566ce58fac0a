"""What models write beside their templates' forms, and how ambiguous and malformed calls are read."""

import json
import sys

import pytest

from testkit.tool_calls.examples import Reply
from testkit.tool_calls.formats import FORMATS
from tests.plugins.parsers.replies import parse_both_ways, parse_chunks

STRING = {"type": "string"}
TOOLS = {"f": {"type": "object", "properties": {"a": STRING, "n": {"type": "integer"}}}, "g": None}
UNESCAPED = ["gemma-4", "glm-5.3", "nemotron-3"]
LONG = "x" * 100


def parse(family, output, tools=TOOLS, **options):
    return parse_both_ways(family, tools, output, **{"in_reasoning": False} | options)


def write(family, *calls):
    return FORMATS[family].write_calls(calls).strip()


def called(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("llama-4", "[ f(a='x\\'\\u00e9', n=+1,), ]"),
        ("llama-4", '<|python_start|>[f(a="""x\'\\xe9""", n=01)]<|python_end|><|eom|>'),
        ("llama-4", '{"type": "function", "name": "f", "parameters": {"a": "x\'é", "n": 1}}'),
        ("llama-4", '[{"parameters": {"a": "x\'é", "n": 1}, "name": "f"}]'),
        ("qwen3-omni", '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"x\'é\\", \\"n\\": 1}"}'),
        ("gemma-4", '<|tool_call>:f(a: "x\'é", "n": 1)<tool_call|><|tool_response>'),
        ("gemma-4", "<channel|><|tool_call>call:f{a:x'é,n:1}<tool_call|>"),
        ("glm-5.3", write("glm-5.3", ("f", {"a": "x'é", "n": " 1 "})).replace("><", ">\n<")),
        ("nemotron-3", "<function=f><parameter=a>x'é</parameter><parameter=n>1</parameter></function>"),
    ],
)
def test_other_spellings_of_a_call(family, output):
    reply = parse(family, output)
    assert (reply.content, called(reply)) == ("", [("f", {"a": "x'é", "n": 1})])


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_to_a_tool_that_was_not_offered_is_text(family):
    output = write(family, ("F", {"a": LONG}))
    assert parse(family, output) == parse(family, output, tools={}) == Reply("", output, [])


@pytest.mark.parametrize("family", FORMATS)
def test_a_cut_call_is_text_unless_it_has_begun_to_stream(family):
    output = write(family, ("f", {"a": f"{LONG}!"}))
    short = output[: output.index(LONG) + 80]
    assert parse(family, short) == Reply("", short, [])
    assert parse(family, output.partition("!")[0]) == Reply("", "", [("f", '{"a": "' + LONG)])


@pytest.mark.parametrize("family", FORMATS)
def test_calls_beyond_the_limit_are_text(family):
    reply = parse(family, write(family, ("g", {}), ("f", {"a": "second"})), max_calls=1)
    assert (called(reply), "second" in reply.content) == ([("g", {})], True)


@pytest.mark.parametrize("family", UNESCAPED)
def test_the_schema_decides_whether_a_string_holds_another_argument(family):
    output = write(family, ("f", {"a": "1", "b": "2"}))
    assert list(called(parse(family, output))[0][1]) == ["a", "b"]
    closed = {"f": TOOLS["f"] | {"additionalProperties": False}}
    [(_, arguments)] = called(parse(family, output, closed))
    assert (list(arguments), write(family, ("f", arguments))) == (["a"], output)


@pytest.mark.parametrize("family", UNESCAPED)
def test_a_string_may_quote_whole_calls(family):
    example = write(family, ("f", {"a": "inner", "n": 2}))
    calls = [("f", {"a": f"{example}{example} and {example}", "n": 1}), ("f", {"a": example})]
    assert called(parse(family, write(family, *calls))) == calls


@pytest.mark.parametrize("family", UNESCAPED)
def test_a_quoted_call_does_not_pair_with_the_tags_in_a_later_string(family):
    example = write(family, ("f", {"a": "inner"}))
    calls = [("f", {"a": f"{example}."}), ("f", {"a": example.partition("inner")[2] + "."})]
    assert called(parse(family, write(family, *calls))) == calls


@pytest.mark.parametrize("family", UNESCAPED)
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_closes(family):
    closer = FORMATS[family].reasoning.partition("{}")[2]
    draft = write(family, ("f", {"a": "1"}))
    assert parse(family, f"Maybe {draft}?{closer}No.", in_reasoning=True) == Reply(f"Maybe {draft}?", "No.", [])
    reply = parse(family, "So " + write(family, ("f", {"a": closer})), in_reasoning=True)
    assert (reply.reasoning, called(reply)) == ("So ", [("f", {"a": closer})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "integer", "maximum": 5}]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1]", "[1]"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 50, "type": 7, "enum": 1}, "12", 12),
    ],
)
def test_the_schema_decides_an_unquoted_value_s_type(schema, text, value):
    reply = parse("glm-5.3", write("glm-5.3", ("f", {"a": text})), {"f": {"properties": {"a": schema}}})
    assert called(reply) == [("f", {"a": value})]


@pytest.mark.parametrize(("family", "start"), [("llama-4", "[f(a="), ("gemma-4", "<|tool_call>call:f{a:")])
def test_very_deep_nesting_is_text(family, start):
    assert parse(family, start + "[" * 2000) == Reply("", start + "[" * 2000, [])


def function_calls(family, output):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        parse_chunks(family, TOOLS, [output[at : at + 4] for at in range(0, len(output), 4)], in_reasoning=False)
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("family", FORMATS)
def test_work_is_linear_in_the_output(family):
    call = write(family, ("f", {"a": "1"}))
    shapes = [
        lambda times: write(family, ("f", {"a": call * times})),
        lambda times: f"{call} and " * times,
        lambda times: call[: call.index("1")] * times,
    ]
    for shape in shapes:
        assert function_calls(family, shape(80)) < 5 * function_calls(family, shape(20))
