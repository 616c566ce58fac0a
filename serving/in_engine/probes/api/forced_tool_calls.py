"""The grammar of a tool call that `tool_choice` forces."""

from typing import Any

from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

_ONLY_CITY = "Oslo"
_PARAMETERS = {"type": "object", "properties": {"city": {"enum": [_ONLY_CITY]}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "parameters": _PARAMETERS}}


@probe("forced-call-schema", "A forced tool call's arguments can violate its schema, unless the tool is `strict`")
def forced_call_schema() -> ProbeFinding:
    choices = {"required": ("required",), "named": ({"type": "function", "function": {"name": "weather"}},)}
    return check_cases(_check_grammar, choices, "the grammar enforces the schema")


def _check_grammar(choice: Any) -> str | None:
    protocol = import_or_skip("vllm.entrypoints.openai.chat_completion.protocol")
    registry = import_or_skip("vllm.tool_parsers.structural_tag_registry")
    messages = [{"role": "user", "content": "Hello"}]
    request = protocol.ChatCompletionRequest(messages=messages, tools=[_TOOL], tool_choice=choice)
    grammar = registry.get_model_structural_tag("deepseek_v4", request.tools, request.tool_choice, reasoning=False)
    return None if _ONLY_CITY in grammar.model_dump_json() else "the grammar accepts any arguments"
