"""Patchbay's parser behind vLLM's real chat, Responses and Messages APIs, on each pinned release."""

import json

import openai
import pytest

from testkit.tool_calls.formats import FORMATS

pytestmark = pytest.mark.move

SEAT = {"type": "object", "properties": {"row": {"type": "integer"}, "window": {"type": "boolean"}}}
PROPERTIES = {"note": {"type": "string"}, "seat": {"$ref": "#/$defs/Seat"}, "vip": {"type": ["boolean", "null"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["note", "seat"], "$defs": {"Seat": SEAT}}
FUNCTION = {"name": "book-seat", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
NAMED = {"type": "function", "function": {"name": "book-seat"}}
LONG = "long enough to be streamed " * 4
ARGUMENTS = {"note": f"{LONG}</tool_call><tool_call|>)]", "seat": {"row": 12, "window": False}, "vip": None}


def chat(server, stream, **fields):
    response = server.chat(tools=TOOLS, stream=stream, **fields)
    choices = [choice for chunk in response for choice in chunk.choices] if stream else response.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    return {
        "reasoning": "".join(getattr(message, "reasoning", None) or "" for message in messages),
        "content": "".join(message.content or "" for message in messages),
        "name": "".join(call.name or "" for call in calls),
        "arguments": "".join(call.arguments for call in calls),
        "finish": choices[-1].finish_reason,
    }


def response_items(server, stream, **fields):
    tools = [{"type": "function", **FUNCTION}]
    response = server.openai.responses.create(model="m", input="Hello", tools=tools, stream=stream, **fields)
    if stream:
        return [event.item for event in response if event.type == "response.output_item.done"]
    return response.output


def responses(server, stream, **fields):
    items = response_items(server, stream, **fields)
    [call] = (item for item in items if item.type == "function_call")
    return "".join(item.content[0].text for item in items if item.type == "message"), json.loads(call.arguments)


def messages(server, stream):
    request = {"model": "m", "max_tokens": 999, "messages": [{"role": "user", "content": "Hello"}]}
    request["tools"] = [{"name": "book-seat", "input_schema": SCHEMA}]
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            response = events.get_final_message()
    else:
        response = server.anthropic.messages.create(**request)
    [call] = (block for block in response.content if block.type == "tool_use")
    return "".join(block.text for block in response.content if block.type == "text"), call.input, response.stop_reason


def turn(family, arguments=ARGUMENTS, before="", after=""):
    markup = FORMATS[family]
    thought = markup.reasoning.format("Is `<tool_call>` next?")
    return thought + before + markup.write_calls([("book-seat", arguments)]).strip() + after


@pytest.mark.parametrize("family", FORMATS)
def test_chat_returns_the_reasoning_the_text_and_the_call(pinned_server, family):
    pinned_server.configure(family, turn(family, before="[1] Booking.", after=" Done."))
    expected = {"reasoning": "Is `<tool_call>` next?" if FORMATS[family].reasoning else ""}
    expected |= {"content": "[1] Booking. Done.", "name": "book-seat", "arguments": json.dumps(ARGUMENTS)}
    assert [chat(pinned_server, stream) for stream in (False, True)] == [expected | {"finish": "tool_calls"}] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_messages_return_a_call_and_the_text_after_it(pinned_server, stream):
    arguments = {"seat": {"row": 1}, "note": LONG}
    pinned_server.configure("glm-5.3", turn("glm-5.3", arguments, after="Done."))
    assert responses(pinned_server, stream) == ("Done.", arguments)
    assert messages(pinned_server, stream) == ("Done.", arguments, "tool_use")


def test_a_cut_call_is_returned_as_far_as_it_got(pinned_server):
    pinned_server.configure("glm-5.3", turn("glm-5.3").partition("</tool_call>")[0], finish_reason="length")
    for stream in (False, True):
        reply = chat(pinned_server, stream)
        assert (reply["arguments"], reply["finish"]) == ('{"note": "' + LONG, "length")
        call = response_items(pinned_server, stream)[-1]
        assert (call.arguments, call.status) == (reply["arguments"], "incomplete")
    assert messages(pinned_server, stream=False) == ("", {"note": LONG}, "max_tokens")


def test_reasoning_that_the_prompt_opens_is_parsed_and_counted(pinned_server):
    pinned_server.configure("gemma-4", "Fine<channel|>Booked.")
    call = {"id": "1", "type": "function", "function": {"name": "book-seat", "arguments": "{}"}}
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "ok"})
    fields = {"messages": history, "chat_template_kwargs": {"enable_thinking": True}}
    for stream in (False, True):
        reply = chat(pinned_server, stream, **fields)
        assert (reply["reasoning"], reply["content"]) == ("Fine", "Booked.")
    assert pinned_server.chat(**fields).usage.completion_tokens_details.reasoning_tokens == len("Fine")


@pytest.mark.parametrize(("thinking", "output"), [(True, "Easy.\n</think>\n\n Paris"), (False, " Paris")])
def test_qwen_answers_without_the_blank_line_after_its_reasoning(pinned_server, thinking, output):
    pinned_server.configure("qwen3.6", output)
    for stream in (False, True):
        reply = chat(pinned_server, stream, chat_template_kwargs={"enable_thinking": thinking})
        assert (reply["reasoning"], reply["content"]) == ("Easy." * thinking, " Paris")


def test_nemotron_can_answer_with_its_reasoning(pinned_server):
    pinned_server.configure("nemotron-3", "Paris", finish_reason="length")
    options = {"chat_template_kwargs": {"force_nonempty_content": True}}
    assert [chat(pinned_server, stream, **options)["content"] for stream in (False, True)] == ["Paris"] * 2


@pytest.mark.parametrize("family", FORMATS)
def test_a_forced_call_is_written_as_the_template_does_and_must_fit(pinned_server, family):
    fitting = ARGUMENTS | {"note": "a <b>\n"}
    allowed = []
    for arguments, choice in ((fitting, NAMED), (fitting, "required"), (fitting | {"seat": {"row": "A"}}, NAMED)):
        written = FORMATS[family].write_calls([("book-seat", arguments)])
        if family == "gemma-4" and pinned_server.is_older:
            in_order = {name: arguments[name] for name in SCHEMA["properties"]}
            written = f"<|tool_call>call:book-seat{json.dumps(in_order)}<tool_call|>"
        pinned_server.configure(family, written)
        assert json.loads(chat(pinned_server, False, tool_choice=choice)["arguments"]) == arguments
        allowed.append(pinned_server.recorded("grammar_allows"))
    assert allowed == [True, True, False]


@pytest.mark.parametrize("family", FORMATS)
def test_random_output_under_a_forced_call_s_grammar_parses_to_calls_that_fit(pinned_server, family):
    assert pinned_server.call("/forced-call-misfits", {"family": family, "examples": 8}) == []


LINES = {
    "syntax": "lark",
    "definition": 'start: "Begin \\"é\\"" LF line+\nline: ("+" | "-") /.*/ LF\n%import common.LF',
}
INPUTS = [
    (LINES, 'Begin "é"\n+a = "\\b"\t]\n-\n', ['Begin "é"\n', 'Begin "é"\n+a\nb\n']),
    ({"syntax": "regex", "definition": r'[\^!-\]]{2}[^a-c\-"]\s'}, '"\\d\n', ['"\\-\n', '"\\"\n', "_^d "]),
]


def forced_custom_call(server, grammar, namespace=None):
    tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", **grammar}}
    if namespace:
        tool = {"type": "namespace", "name": namespace, "description": "", "tools": [tool]}
    response = server.openai.responses.create(model="m", input="Hello", tools=[tool], tool_choice="required")
    return response.output[-1].input


@pytest.mark.parametrize(("family", "namespace"), [*((family, None) for family in FORMATS), ("glm-5.3", "files")])
def test_a_forced_custom_call_must_fit_its_grammar(server, family, namespace):
    name = f"{namespace}__edit" if namespace else "edit"
    for grammar, fitting, others in INPUTS:
        for text in (fitting, *others):
            server.configure(family, FORMATS[family].write_calls([(name, {"input": text})]))
            assert forced_custom_call(server, grammar, namespace) == text
            assert server.recorded("grammar_allows") == (text == fitting), text


def test_a_custom_grammar_that_cannot_be_enforced_is_rejected(server):
    server.configure("glm-5.3")
    with pytest.raises(openai.BadRequestError, match="grammar of edit cannot be enforced"):
        forced_custom_call(server, {"syntax": "lark", "definition": "start: missing"})


def test_gemma_is_forced_even_if_it_does_not_think(server):
    server.configure("gemma-4", turn("gemma-4", {"note": "", "seat": {}}))
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    responses(server, False, tool_choice={"type": "function", "name": "book-seat"}, extra_body=thinking)
    assert (server.recorded("reasoning_ended"), server.recorded("grammar_allows")) == (True, True)


def test_a_schema_that_cannot_be_enforced_is_rejected_unless_it_is_not_strict(server):
    server.configure("glm-5.3", "<tool_call>book-seat</tool_call>")
    function = FUNCTION | {"parameters": {"properties": {"seat": {"type": "chair"}}}}
    with pytest.raises(openai.BadRequestError, match="parameters of book-seat cannot be enforced"):
        server.chat(tools=[{"type": "function", "function": function}], tool_choice=NAMED)
    response = server.chat(tools=[{"type": "function", "function": function | {"strict": False}}], tool_choice=NAMED)
    assert response.choices[0].message.tool_calls[0].function.arguments == "{}"


@pytest.mark.parametrize("family", FORMATS)
def test_a_final_assistant_message_on_messages_is_continued_as_text(pinned_server, family):
    pinned_server.configure(family, " three.")
    history = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]
    [block] = pinned_server.anthropic.messages.create(model="m", max_tokens=99, messages=history).content
    assert (block.type, block.text.strip()) == ("text", "three.")
    assert pinned_server.recorded("prompt").endswith("One, two,")
