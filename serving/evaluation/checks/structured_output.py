"""Tool calls and schemas, streamed and not. A grammar forces each answer, so a weak model gives them too."""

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

_QUESTION = [{"role": "user", "content": 'What is the weather in Oslo? Call get_weather with {"city": "Oslo"}.'}]
_FOR_JSON = [{"role": "user", "content": 'Which city is in Norway? Answer as {"city": "NAME"}.'}]
_TOKENS, _TOKENS_TO_THINK = 80, 2048
_WAYS = ("whole", "streamed")
# A grammar allows any run of spaces, which a weak model may never leave.
_NO_LOOPS = {"frequency_penalty": 1}
_MARKED_CALL = re.compile(r"(?:<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*+\[?\s*+(?=\{)")


@dataclass
class _Said:
    content: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    finish: str | None = None
    tokens: list[int] = field(default_factory=list)
    thought: bool = False

    def add(self, choice: ChoiceFields, message: ChatMessage) -> None:
        self.content += message.get("content") or ""
        self.thought |= bool(message.get("reasoning") or message.get("reasoning_content"))
        self.finish = choice.get("finish_reason") or self.finish
        self.tokens += choice.get("token_ids") or []
        for place, call in enumerate(message.get("tool_calls") or ()):
            index, more = call.get("index", place), call.get("function") or {}
            name, arguments = self.calls.get(index, ("", ""))
            self.calls[index] = (name + (more.get("name") or ""), arguments + (more.get("arguments") or ""))


def _ask(server: Server, way: str, messages: list[dict[str, Any]], **fields: Any) -> _Said:
    for tokens in (_TOKENS, _TOKENS_TO_THINK):
        said, asked = _Said(), {"max_tokens": tokens, "return_token_ids": True, **fields}
        if way == "streamed":
            for part in (part for chunk in server.chat_events(messages, **asked) for part in chunk["choices"]):
                said.add(part, part["delta"])
        else:
            for choice in server.chat(messages, ChatResponse, **asked)["choices"]:
                said.add(choice, choice["message"])
        if said.finish is None:
            raise MalformedResponseError(CHAT, f"a {way} answer has no `finish_reason`")
        # vLLM reports a call that the limit has cut off as a finished one.
        if len(said.tokens) >= tokens:
            said.finish = "length"
        if not (said.finish == "length" and said.thought):
            break
    # No grammar binds a thought, so a model may end there. An answer among its tokens was lost by the server.
    only_thought = said.thought and said.tokens and not (said.content or said.calls)
    if only_thought and "city" not in server.detokenize(said.tokens):
        said.finish = "length"
    return said


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _fits(text: str) -> bool:
    schema = load_corpus().tools[0]["function"]["parameters"]
    return _parsed(text) in [{"city": city} for city in schema["properties"]["city"]["enum"]]


def _ask_each_way(server: Server, messages: list[dict[str, Any]], *cases: dict[str, Any]) -> list[dict[str, _Said]]:
    with ThreadPoolExecutor(len(cases) * len(_WAYS)) as pool:
        asked = [{way: pool.submit(_ask, server, way, messages, **case) for way in _WAYS} for case in cases]
        return [{way: reply.result() for way, reply in case.items()} for case in asked]


def _judged(answers: list[tuple[str, _Said]], is_right: Callable[[_Said], bool], sound: str) -> CheckResult:
    finished = [(way, said) for way, said in answers if said.finish != "length"]
    for way, said in finished:
        if not is_right(said):
            shown = str(list(said.calls.values()) or said.content)[:200]
            return CheckResult("fail", f"A {way} answer is not what its grammar allows: {shown!r}")
    if unseen := set(_WAYS) - {way for way, _ in finished}:
        return CheckResult("unknown", f"The model did not finish a {min(unseen)} answer.")
    return CheckResult("pass", sound)


def check_schemas(target: EvalTarget) -> CheckResult:
    schema = load_corpus().tools[0]["function"]["parameters"]
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    [answers] = _ask_each_way(target.server, _FOR_JSON, {"response_format": form, **_NO_LOOPS})
    return _judged(
        [*answers.items()], lambda said: _fits(said.content), "Answers fit their schema, whole and streamed."
    )


def check_tool_calls(target: EvalTarget) -> CheckResult:
    [tool] = load_corpus().tools
    name = tool["function"]["name"]
    strict = {"tools": [tool | {"function": tool["function"] | {"strict": True}}], **_NO_LOOPS}
    forced = [strict | {"tool_choice": each} for each in ({"type": "function", "function": {"name": name}}, "required")]
    try:
        named, required, free = _ask_each_way(target.server, _QUESTION, *forced, {"tools": [tool]})
    except HttpStatusError as error:
        if "--tool-call-parser" in error.said:
            return CheckResult("absent", "The server has no tool parser.")
        raise
    if fault := _fault_when_free(free["whole"], free["streamed"], name):
        return CheckResult("fail", fault)

    def is_right(said: _Said) -> bool:
        return bool(said.calls) and all(called == name and _fits(text) for called, text in said.calls.values())

    return _judged([*named.items(), *required.items()], is_right, "Forced calls fit their schema, whole and streamed.")


def _fault_when_free(whole: _Said, streamed: _Said, name: str) -> str | None:
    """Whether to call, and how well, is up to the model. What the server makes of its tokens is not."""
    for said in (whole, streamed):
        if said.finish != "length" and not said.calls and _holds_a_call(said.content, name):
            return f"A well-formed call came as text: {said.content[:200]!r}"
    one, other = (
        [(called, _parsed(arguments)) for called, arguments in said.calls.values()] for said in (whole, streamed)
    )
    if whole.tokens and whole.tokens == streamed.tokens and whole.finish == "tool_calls" and one != other:
        return f"The same tokens gave {str(one)[:200]!r} whole, and {str(other)[:200]!r} streamed."
    return None


def _holds_a_call(content: str, name: str) -> bool:
    try:
        marked = _MARKED_CALL.search(content)
        call = json.JSONDecoder().raw_decode(content, marked.end())[0] if marked else {}
    except (ValueError, RecursionError):
        return False
    return call.get("name") == name and "arguments" in call
