"""Reasoning, schemas and inputs, as the recipes serve them. The older vLLM release fails some of these."""

import json

import pytest

from testkit.checkpoints import configs
from tests.requests.media import red_png

HELLO = {"model": "m", "max_tokens": 2000, "messages": [{"role": "user", "content": "Hello"}]}


def test_glms_second_stage_gets_the_top_k_of_the_first(server, tmp_path):
    config = configs.glm()
    (tmp_path / "config.json").write_text(json.dumps(config))
    owners = [layer for layer, kind in enumerate(config["indexer_types"]) if kind == "full"]
    nearest = [max(owner for owner in owners if owner <= layer) for layer in range(config["num_hidden_layers"])]
    assert server.call("/pipeline", {"folder": str(tmp_path)}) == nearest


def test_glms_reasoning_stays_out_of_the_content_when_thinking_is_switched_off(server):
    server.configure("glm-5.3", "France, so Paris.</think>Paris")
    message = server.chat(chat_template_kwargs={"enable_thinking": False}).choices[0].message
    assert (message.reasoning, message.content) == ("France, so Paris.", "Paris")


def test_the_anthropic_api_switches_thinking_off(server):
    server.configure("nemotron-3")
    server.anthropic.messages.create(**HELLO, thinking={"type": "disabled"})
    assert server.recorded("prompt").endswith("<think></think>")


def test_the_anthropic_api_passes_a_thinking_budget_on(server):
    server.configure("nemotron-3")
    server.anthropic.messages.create(**HELLO, thinking={"type": "enabled", "budget_tokens": 1024})
    assert server.recorded("thinking_budget") == 1024


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"allOf": [{"type": "string"}, {"enum": ["yes", "no"]}]}, '"yes"', '"maybe"'),
        ({"type": ["integer", "null"], "multipleOf": 5}, "10", "7"),
    ],
    ids=["allOf", "nullable"],
)
def test_a_schema_is_enforced(server, schema, valid, invalid):
    whole = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    allowed = []
    for value in (valid, invalid):
        server.configure("glm-5.3", f'{{"a": {value}}}')
        server.chat(response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": whole}})
        allowed.append(server.recorded("grammar_allows"))
    assert allowed == [True, False]


def test_the_responses_api_accepts_an_assistant_item_without_content(pinned_server):
    pinned_server.configure("gemma-4")
    empty = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": []}
    items = [{"role": "user", "content": "Hello"}, empty, {"role": "user", "content": "Still there?"}]
    assert pinned_server.openai.responses.create(model="m", input=items).output_text == "Yes."


def test_a_transparent_colour_becomes_the_background(server):
    assert server.call("/first-pixel", {"url": red_png(2)}) == [255, 0, 0]
    assert server.call("/first-pixel", {"url": red_png(2, red_is_transparent=True)}) == [255, 255, 255]
