"""Requests to vLLM's API server, under a recipe's command line."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.move]


@pytest.mark.parametrize("mode", ["non-streaming", "streaming"])
@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
@pytest.mark.parametrize("recipe", ["glm-5.3", "nemotron-3"])
def test_hiding_the_reasoning_keeps_a_json_response(observed, recipe, kind, mode):
    messages = observed("hidden_reasoning")[recipe][kind][mode]
    assert messages["shown"] == {"reasoning": "France, so Paris.", "content": '{"city": "Paris"}'}
    assert messages["hidden"] == {"reasoning": "", "content": '{"city": "Paris"}'}


@pytest.mark.parametrize("recipe", ["glm-5.3", "nemotron-3", "gemma-4"])
def test_a_clients_token_ids_do_not_replace_its_messages(observed, recipe):
    prompts = observed("client_token_ids")[recipe]
    assert "From the messages" in prompts["without ids"]
    assert prompts["with ids"] == prompts["without ids"]


@pytest.mark.parametrize("mode", ["non-streaming", "streaming"])
@pytest.mark.parametrize("recipe", ["glm-5.3", "nemotron-3"])
def test_a_custom_tool_in_a_namespace_is_offered_and_called(observed, recipe, mode):
    result = observed("custom_tools")[recipe]
    assert result[mode] == [{"type": "custom_tool_call", "namespace": "shell", "name": "run", "input": "ls"}]
    assert "Runs one command" in result["namespace prompt"]


@pytest.mark.parametrize("recipe", ["glm-5.3", "nemotron-3"])
def test_a_custom_tools_grammar_reaches_the_prompt(observed, recipe):
    result = observed("custom_tools")[recipe]
    assert result["grammar status"] == 200
    assert "ls|pwd" in result["grammar prompt"]
