"""Checks tool calls and JSON schemas, streaming and not. A grammar forces each output, so a weak model passes too."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.corpus import load_corpus
from serving.evaluation.responses import ChatMessage, ChatResponse, ChoiceFields, MalformedResponseError
from serving.evaluation.server import CHAT, HttpStatusError, Server

_TOOL_PROMPT = [{"role": "user", "content": 'What is the weather in Oslo? Call get_weather with {"city": "Oslo"}.'}]
_JSON_PROMPT = [{"role": "user", "content": 'Which city is in Norway? Answer as {"city": "NAME"}.'}]
_MAX_TOKENS, _MAX_REASONING_TOKENS = 80, 2048
_MODES = ("non-streaming", "streaming")
# A grammar allows unlimited whitespace, which a weak model may repeat forever.
_NO_LOOPS = {"frequency_penalty": 1}
_MARKED_CALL = re.compile(r"(?:<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*+\[?\s*+(?=\{)")


@dataclass
class _ChatOutput:
    content: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    finish: str | None = None
    tokens: list[int] = field(default_factory=list)
    has_reasoning: bool = False

    def add(self, choice: ChoiceFields, message: ChatMessage) -> None:
        self.content += message.get("content") or ""
        self.has_reasoning |= bool(message.get("reasoning") or message.get("reasoning_content"))
        self.finish = choice.get("finish_reason") or self.finish
        self.tokens += choice.get("token_ids") or []
        for position, call in enumerate(message.get("tool_calls") or ()):
            index, more = call.get("index", position), call.get("function") or {}
            name, arguments = self.calls.get(index, ("", ""))
            self.calls[index] = (name + (more.get("name") or ""), arguments + (more.get("arguments") or ""))


def _chat(server: Server, mode: str, messages: list[dict[str, Any]], **fields: Any) -> _ChatOutput:
    for tokens in (_MAX_TOKENS, _MAX_REASONING_TOKENS):
        output, request = _ChatOutput(), {"max_tokens": tokens, "return_token_ids": True, **fields}
        if mode == "streaming":
            for part in (part for chunk in server.chat_events(messages, **request) for part in chunk["choices"]):
                output.add(part, part["delta"])
        else:
            for choice in server.chat(messages, ChatResponse, **request)["choices"]:
                output.add(choice, choice["message"])
        if output.finish is None:
            raise MalformedResponseError(CHAT, f"a {mode} response has no `finish_reason`")
        # vLLM reports a call that max_tokens truncated as a finished one.
        if len(output.tokens) >= tokens:
            output.finish = "length"
        if not (output.finish == "length" and output.has_reasoning):
            break
    # The grammar does not constrain reasoning, so a model may stop there. If its tokens do contain an answer,
    # the server lost it.
    only_reasoning = output.has_reasoning and output.tokens and not (output.content or output.calls)
    if only_reasoning and "city" not in server.detokenize(output.tokens):
        output.finish = "length"
    return output


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _matches_schema(text: str) -> bool:
    schema = load_corpus().tools[0]["function"]["parameters"]
    return _parsed(text) in [{"city": city} for city in schema["properties"]["city"]["enum"]]


def _chat_in_both_modes(
    server: Server, messages: list[dict[str, Any]], *cases: dict[str, Any]
) -> list[dict[str, _ChatOutput]]:
    with ThreadPoolExecutor(len(cases) * len(_MODES)) as pool:
        futures = [{mode: pool.submit(_chat, server, mode, messages, **case) for mode in _MODES} for case in cases]
        return [{mode: future.result() for mode, future in case.items()} for case in futures]


def _check_outputs(
    outputs: list[tuple[str, _ChatOutput]], is_valid: Callable[[_ChatOutput], bool], pass_summary: str
) -> CheckResult:
    finished = [(mode, output) for mode, output in outputs if output.finish != "length"]
    for mode, output in finished:
        if not is_valid(output):
            shown = str(list(output.calls.values()) or output.content)[:200]
            return CheckResult("fail", f"A {mode} response violates its grammar: {shown!r}")
    if unfinished := set(_MODES) - {mode for mode, _ in finished}:
        return CheckResult("unknown", f"The model did not finish a {min(unfinished)} response.")
    return CheckResult("pass", pass_summary)


def check_schemas(target: EvalTarget) -> CheckResult:
    schema = load_corpus().tools[0]["function"]["parameters"]
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    [outputs] = _chat_in_both_modes(target.server, _JSON_PROMPT, {"response_format": response_format, **_NO_LOOPS})
    return _check_outputs(
        [*outputs.items()],
        lambda output: _matches_schema(output.content),
        "Outputs match their schema, streaming or not.",
    )


def check_tool_calls(target: EvalTarget) -> CheckResult:
    [tool] = load_corpus().tools
    name = tool["function"]["name"]
    strict = {"tools": [tool | {"function": tool["function"] | {"strict": True}}], **_NO_LOOPS}
    forced = [strict | {"tool_choice": each} for each in ({"type": "function", "function": {"name": name}}, "required")]
    try:
        named, required, auto = _chat_in_both_modes(target.server, _TOOL_PROMPT, *forced, {"tools": [tool]})
    except HttpStatusError as error:
        if "--tool-call-parser" in error.message:
            return CheckResult("absent", "The server has no tool parser.")
        raise
    if problem := _auto_tool_choice_problem(auto["non-streaming"], auto["streaming"], name):
        return CheckResult("fail", problem)

    def is_valid(output: _ChatOutput) -> bool:
        return bool(output.calls) and all(
            called == name and _matches_schema(text) for called, text in output.calls.values()
        )

    return _check_outputs(
        [*named.items(), *required.items()], is_valid, "Forced calls match their schema, streaming or not."
    )


def _auto_tool_choice_problem(whole: _ChatOutput, streamed: _ChatOutput, name: str) -> str | None:
    """Return a tool parser problem, if any. Whether and how well the model calls the tool is not checked."""
    for output in (whole, streamed):
        if output.finish != "length" and not output.calls and _contains_tool_call(output.content, name):
            return f"A well-formed call was returned as text: {output.content[:200]!r}"
    one, other = (
        [(called, _parsed(arguments)) for called, arguments in output.calls.values()] for output in (whole, streamed)
    )
    if whole.tokens and whole.tokens == streamed.tokens and whole.finish == "tool_calls" and one != other:
        return f"The same tokens gave {str(one)[:200]!r} without streaming, and {str(other)[:200]!r} with it."
    return None


def _contains_tool_call(content: str, name: str) -> bool:
    try:
        marked = _MARKED_CALL.search(content)
        call = json.JSONDecoder().raw_decode(content, marked.end())[0] if marked else {}
    except (ValueError, RecursionError):
        return False
    return call.get("name") == name and "arguments" in call
