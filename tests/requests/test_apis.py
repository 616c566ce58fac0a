"""Each part of a chat, Responses or Messages request reaches the prompt, or is rejected by name."""

import base64
import json

import openai
import pytest

from serving.gateway.api.context_overflow import find_overflow

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
BASE = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hello"}, MESSAGES: {"messages": HELLO, "max_tokens": 2000}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
OPEN = {"name": "open", "description": "Opens a file", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "name": "open", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "ferry"'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file", "format": GRAMMAR}
FERRY = base64.b64encode(b"ferry").decode()
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": FERRY}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def assistant(**fields):
    return {"messages": [*HELLO, {"role": "assistant", **fields}, *HELLO]}


def tool_result(*blocks, **fields):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "open", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("Opened."), *blocks], **fields}
    return {"messages": [*HELLO, call, {"role": "user", "content": [result]}]}


def items(*given):
    return {"input": [*HELLO, *given]}


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


def glm_call(name, key, value):
    return f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def post(server, path, fields):
    return server.call(path, {"model": "m", **BASE[path], **fields})


PLAIN = {"type": "text", "media_type": "text/plain", "data": "ferry"}
FILE = {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{FERRY}"}
CALL = {"type": "function_call", "call_id": "c", "name": "open", "arguments": "{}"}
USED = {
    "document in a result": (MESSAGES, tool_result(document(PLAIN)), "ferry"),
    "document's title": (MESSAGES, user(document(PLAIN, title="Times", context="Winter")), "Times\nContext: Winter"),
    "base64 document": (MESSAGES, user(document(PLAIN | {"type": "base64", "data": FERRY})), "ferry"),
    "document of blocks": (MESSAGES, tool_result(document({"type": "content", "content": [text("ferry")]})), "ferry"),
    "search result": (
        MESSAGES,
        tool_result({"type": "search_result", "source": "a", "content": [text("pier")]}),
        "pier",
    ),
    "is_error": (MESSAGES, tool_result(is_error=True), "Error:\nOpened."),
    "tool reference": (
        MESSAGES,
        tool_result({"type": "tool_reference", "tool_name": "open"}) | {"tools": [OPEN]},
        'Opened.\n{"name": "open", "description": "Opens a file"',
    ),
    "input examples": (MESSAGES, {"tools": [OPEN | {"input_examples": [{"path": "ferry"}]}]}, "ferry"),
    "refusal": (CHAT, assistant(content="Well.", refusal="No ferry"), "Well.\nNo ferry"),
    "second part": (
        RESPONSES,
        items({"role": "assistant", "content": [text("One", "output_text"), {"type": "refusal", "refusal": "Two"}]}),
        "One\nTwo",
    ),
    "file": (RESPONSES, items({"role": "user", "content": [FILE]}), "a.txt\n\nferry"),
    "file in a result": (
        RESPONSES,
        items(CALL, {"type": "function_call_output", "call_id": "c", "output": [FILE]}),
        "ferry",
    ),
    "verbosity": (RESPONSES, {"text": {"verbosity": "low"}}, "brief"),
    "namespace": (
        RESPONSES,
        {"tools": [{"type": "namespace", "name": "files", "description": "ferry", "tools": [FUNCTION]}]},
        "ferry",
    ),
    "grammar": (RESPONSES, {"tools": [PATCH]}, "ferry"),
}
REJECTED = [
    (CHAT, {"guided_json": SCHEMA}, "guided_json"),
    (CHAT, {"functions": [OPEN]}, "functions"),
    (CHAT, {"\ud7ff" * 500: 1}, "\\ud7ff" * 100),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format.schema"),
    (CHAT, {"tools": [{"type": "function", "function": OPEN}]}, "tools[0].function.input_schema"),
    (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    (CHAT, assistant(content="A", function_call={"name": "open"}), "messages[1].function_call"),
    (CHAT, user({"type": "text", "content": "ferry"}), "messages[0].content[0].text"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"tools": [FUNCTION, {"type": "web_search"}]}, "tools[1].type"),
    (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0].type"),
    (RESPONSES, {"tools": [{"type": "tool_search"}]}, "tools[0].execution"),
    (RESPONSES, {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    (RESPONSES, items({"id": "msg_1"}), "input[1].type"),
    (RESPONSES, items({"type": "reasoning", "encrypted_content": "a"}), "input[1].encrypted_content"),
    (RESPONSES, items({"role": "user", "content": [FILE | {"file_id": "a"}]}), "input[1].content[0].file_id"),
    (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management.edits[0]"),
    (MESSAGES, {"system": [{"type": "image", "source": {}}]}, "system[0].type"),
    (MESSAGES, tool_result(PDF), "messages[2].content[0].content[1]"),
    (MESSAGES, tool_result({"type": "video"}), "messages[2].content[0].content[1].type"),
    (MESSAGES, user(document(PLAIN, citations={"enabled": True})), "messages[0].content[0].citations"),
    (MESSAGES, user({"type": "image", "source": {"type": "file"}}), "messages[0].content[0].source.type"),
    (MESSAGES, assistant(content=[{"type": "redacted_thinking", "data": "a"}]), "messages[1].content[0]"),
]
CACHED = {"cache_control": {"type": "ephemeral"}}
# The fields of each CLI's first request, with shorter texts and tools.
AGENTS = {
    "Claude Code": (
        MESSAGES,
        {
            "messages": [*HELLO, {"role": "system", "content": [text("Environment") | CACHED]}],
            "system": [text("x-anthropic-billing-header: a"), text("An agent") | CACHED],
            "tools": [OPEN, OPEN | {"name": "later", "defer_loading": True}],
            "metadata": {"user_id": "a"},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        },
    ),
    "Codex": (
        RESPONSES,
        {
            "input": [
                {"type": "message", "id": "m", "role": "developer", "content": [text("A", "input_text")]},
                *HELLO,
            ],
            "tools": [
                FUNCTION | {"strict": False},
                PATCH,
                {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
                {"type": "web_search", "external_web_access": False},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a",
            "client_metadata": {"turn_id": "a"},
        },
    ),
}


@pytest.mark.parametrize(("path", "fields", "expected"), USED.values(), ids=USED)
def test_a_part_reaches_the_prompt(server, path, fields, expected):
    server.configure("glm-5.3")
    post(server, path, fields)
    assert expected in server.recorded("prompt")


@pytest.mark.parametrize("path", BASE)
def test_the_template_gets_no_null_for_a_missing_description(server, path):
    server.configure("glm-5.3")
    function = {"name": "open", "parameters": SCHEMA}
    tools = {CHAT: {"type": "function", "function": function}, RESPONSES: FUNCTION}
    post(server, path, {"tools": [tools.get(path, {"name": "open", "input_schema": SCHEMA})]})
    assert '"name": "open", "description": ""' in server.recorded("prompt")


@pytest.mark.parametrize(("path", "fields", "name"), REJECTED, ids=[name[:40] for *_, name in REJECTED])
def test_a_part_is_rejected_by_name(server, path, fields, name):
    server.configure("glm-5.3")
    with pytest.raises(openai.BadRequestError) as raised:
        post(server, path, fields)
    assert raised.value.param == name
    assert f"'{name}'" in raised.value.body["message"]


@pytest.mark.parametrize(("path", "fields"), AGENTS.values(), ids=AGENTS)
def test_an_agents_default_request_is_served(server, path, fields):
    server.configure("glm-5.3", "Hm.</think>Ready")
    assert "Ready" in json.dumps(post(server, path, fields))


def respond(server, *, stream, **fields):
    """Returns the final response, which must hold the items that a stream has sent."""
    if not stream:
        return server.openai.responses.create(model="m", **fields)
    with server.openai.responses.stream(model="m", **fields) as events:
        done = [event.item for event in events if event.type == "response.output_item.done"]
        response = events.get_final_response()
    assert [getattr(item, "call_id", None) for item in done] == [getattr(i, "call_id", None) for i in response.output]
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_follow_up_has_the_prompt_of_the_whole_conversation(server, stream):
    server.configure("gemma-4", '<|tool_call>call:patch{input:<|"|>ferry<|"|>}<tool_call|>')
    opening = [{"role": "system", "content": "Be exact."}, *HELLO]
    first = respond(server, stream=stream, input=opening, tools=[PATCH], instructions="Only once.")
    [call] = first.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "ferry")
    assert server.openai.responses.retrieve(first.id).output[0].call_id == call.call_id
    server.configure("gemma-4")
    result = [{"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched."}]
    second = respond(server, stream=stream, input=result, tools=[PATCH], previous_response_id=first.id)
    assert second.previous_response_id == first.id
    respond(server, stream=stream, input="Thanks", tools=[PATCH], previous_response_id=second.id)
    continued = server.recorded("prompt")
    whole = [*opening, call, *result, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Thanks"}]
    respond(server, stream=False, input=whole, tools=[PATCH])
    assert continued == server.recorded("prompt")
    assert "Patched." in continued


@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_can_be_switched_off(server, stream):
    server.configure("glm-5.3", "Hm.</think>" + glm_call("open", "path", "a") + glm_call("open", "path", "b"))
    response = respond(server, stream=stream, input="Go", tools=[FUNCTION], parallel_tool_calls=False)
    assert [json.loads(item.arguments) for item in response.output if item.type == "function_call"] == [{"path": "a"}]
    assert response.output_text == glm_call("open", "path", "b")


def test_a_response_is_kept_for_its_owner_and_only_if_asked(server):
    server.configure("glm-5.3")
    mine, other = ({"extra_headers": {"x-patchbay-owner": name}} for name in "ab")
    kept = respond(server, stream=False, input="Hello", **mine)
    unkept = respond(server, stream=False, input="Hello", store=False, **mine)
    assert server.openai.responses.retrieve(kept.id, **mine).id == kept.id
    for response, owner in ((kept, other), (unkept, mine)):
        with pytest.raises(openai.NotFoundError):
            server.openai.responses.retrieve(response.id, **owner)
        with pytest.raises(openai.NotFoundError):
            respond(server, stream=False, input="And?", previous_response_id=response.id, **owner)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BASE)
def test_the_gateway_recognizes_each_of_vllms_errors_for_a_long_prompt(server, path, stream):
    server.configure("glm-5.3")
    room = 8192 - post(server, CHAT, user(text("~")))["usage"]["prompt_tokens"] + 1
    for length in (room, room + 1, 10**6):
        prompt = {"input": "~" * length} if path == RESPONSES else user(text("~" * length))
        with pytest.raises(openai.BadRequestError) as raised:
            post(server, path, prompt | {"stream": stream})
        overflow = find_overflow(raised.value.response.content)
        assert overflow, raised.value
        assert overflow.prompt_tokens > overflow.max_prompt_tokens == 8191
