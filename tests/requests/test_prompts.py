"""What the recipes' templates give the model, through vLLM's three APIs."""

import json

import pytest

from tests.requests.media import red_png

SYSTEM, QUESTION, THOUGHT, TEXT, RESULT = "Be brief.", "Rain?", "Look it up", "Checking.", "dry"
ARGUMENTS = {"city": 'São "P", {x}', "days": 3}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "description": "D", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
CALL_TEXTS = {
    "gemma-4": '<|tool_call>call:weather{city:<|"|>São "P", {x}<|"|>,days:3}<tool_call|>',
    "llama-4": r'[weather(city="São \"P\", {x}", days=3)]',
}
AFTER_CALL = {
    "gemma-4": '<|tool_response>response:weather{value:<|"|>dry<|"|>}<tool_response|>',
    "llama-4": "<|eom|><|header_start|>ipython<|header_end|>\n\ndry<|eom|><|header_start|>assistant<|header_end|>\n\n",
}


def send_chat(server):
    calls = [{"id": "1", "type": "function", "function": CALL}]
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "reasoning": THOUGHT, "content": TEXT, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": RESULT},
    ]
    server.openai.chat.completions.create(model="m", messages=messages, tools=TOOLS)


def send_responses(server):
    items = [
        {"role": "user", "content": QUESTION},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"role": "assistant", "content": TEXT},
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": RESULT},
    ]
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    server.openai.responses.create(model="m", instructions=SYSTEM, input=items, tools=tools)


def send_messages(server):
    reply = [
        {"type": "thinking", "thinking": THOUGHT, "signature": ""},
        {"type": "text", "text": TEXT},
        {"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS},
    ]
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RESULT}]},
    ]
    tools = [{"name": "weather", "description": "D", "input_schema": SCHEMA}]
    server.anthropic.messages.create(model="m", max_tokens=100, system=SYSTEM, messages=messages, tools=tools)


@pytest.mark.parametrize("recipe", CALL_TEXTS)
def test_a_tool_loop_gives_one_prompt_on_all_three_apis(server, recipe):
    server.configure(recipe)
    prompts = []
    for send in (send_chat, send_responses, send_messages):
        send(server)
        prompts.append(server.recorded("prompt"))
    assert prompts[0].endswith(TEXT + CALL_TEXTS[recipe] + AFTER_CALL[recipe])
    assert prompts[1:] == [prompts[0]] * 2


@pytest.mark.parametrize("recipe", CALL_TEXTS)
def test_the_recipes_parser_reads_the_call_that_its_template_writes(server, recipe):
    server.configure(recipe, CALL_TEXTS[recipe])
    (call,) = server.chat(tools=TOOLS).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)


@pytest.mark.parametrize(("recipe", "image_start"), [("gemma-4", "<|image>"), ("llama-4", "<|image_start|>")])
def test_an_image_stays_between_its_texts(server, recipe, image_start):
    server.configure(recipe)
    before, after = ({"type": "text", "text": text} for text in ("Before", "After"))
    server.chat([before, {"type": "image_url", "image_url": {"url": red_png(16)}}, after])
    assert "After" in server.recorded("prompt").partition(f"Before{image_start}")[2]


@pytest.mark.parametrize(
    ("asked", "given"), [("none", "low"), ("minimal", "low"), ("medium", "high"), ("xhigh", "max")]
)
def test_glm_gets_the_nearest_effort_that_its_template_knows(server, asked, given):
    server.configure("glm-5.3")
    server.chat(reasoning_effort=asked)
    assert f"Reasoning Effort: {given}" in server.recorded("prompt")
    server.openai.responses.create(model="m", input=QUESTION, reasoning={"effort": asked})
    assert f"Reasoning Effort: {given}" in server.recorded("prompt")
