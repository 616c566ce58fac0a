"""Tool call parsing for the recipes' models. The older vLLM release fails several of these."""

import json

import pytest


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    parameters |= {"required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def call_text(recipe, name, key, value):
    return {
        "glm-5.3": f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>",
        "nemotron-3": (
            f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        ),
        "gemma-4": f'<|tool_call>call:{name}{{{key}:<|"|>{value}<|"|>}}<tool_call|>',
    }[recipe]


def calls(response):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in response.choices[0].message.tool_calls
    ]


def argument_deltas(stream):
    deltas = (call for chunk in stream for choice in chunk.choices for call in choice.delta.tool_calls or ())
    return [call.function.arguments for call in deltas if call.function.arguments]


def test_two_calls_stay_apart_when_the_first_is_not_closed(server):
    first = call_text("nemotron-3", "delete", "path", "old.log").replace("</function>\n", "")
    server.configure("nemotron-3", "</think>" + first + "\n" + call_text("nemotron-3", "read", "path", "thesis.tex"))
    response = server.chat(tools=[tool("delete", path="string"), tool("read", path="string")])
    assert calls(response) == [("delete", {"path": "old.log"}), ("read", {"path": "thesis.tex"})]


@pytest.mark.parametrize("recipe", ["nemotron-3", "glm-5.3"])
def test_a_large_integer_is_not_rounded(server, recipe):
    server.configure(recipe, "</think>" + call_text(recipe, "pay", "account", 2**53 + 1))
    assert calls(server.chat(tools=[tool("pay", account="number")])) == [("pay", {"account": 2**53 + 1})]


def test_gemma_streams_a_string_argument_before_it_closes(server):
    text = "abcd" * 50
    server.configure("gemma-4", call_text("gemma-4", "write", "text", text))
    chunks = argument_deltas(server.chat(tools=[tool("write", text="string")], stream=True))
    assert json.loads("".join(chunks)) == {"text": text}
    assert len(chunks) > len(text) / 2


def test_a_strict_tool_leaves_the_response_format_in_force(server):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    fields = {"tools": [tool("count", strict=True, word="string")], "tool_choice": "auto"}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    allowed = []
    for output in ('{"n": 3}', call_text("glm-5.3", "count", "word", "cat"), "Three."):
        server.configure("glm-5.3", output)
        server.chat(**fields)
        allowed.append(server.recorded("grammar_allows"))
    assert allowed == [True, True, False]


def test_an_empty_list_of_tools_is_accepted(pinned_server):
    pinned_server.configure("nemotron-3", "</think>Hi.")
    assert pinned_server.chat(tools=[]).choices[0].message.content == "Hi."


def test_a_null_tool_choice_beside_tools_means_auto(pinned_server):
    pinned_server.configure("nemotron-3", "</think>" + call_text("nemotron-3", "read", "path", "a"))
    response = pinned_server.chat(tools=[tool("read", path="string")], tool_choice=None)
    assert (calls(response), response.choices[0].finish_reason) == ([("read", {"path": "a"})], "tool_calls")


def test_a_forced_call_ends_with_tool_use_on_the_anthropic_api(server):
    server.configure("nemotron-3", "</think>" + call_text("nemotron-3", "read", "path", "a"))
    response = server.anthropic.messages.create(
        model="m",
        max_tokens=200,
        messages=[{"role": "user", "content": "Hello"}],
        tools=[{"name": "read", "input_schema": tool("read", path="string")["function"]["parameters"]}],
        tool_choice={"type": "tool", "name": "read"},
    )
    assert (response.content[-1].input, response.stop_reason) == ({"path": "a"}, "tool_use")


def test_a_custom_tool_of_the_responses_api_is_shown_to_the_model(server):
    server.configure("gemma-4")
    server.openai.responses.create(model="m", input="Hello", tools=[{"type": "custom", "name": "apply_patch"}])
    assert "apply_patch" in server.recorded("prompt")
