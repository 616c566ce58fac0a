"""Sends one chat request with and without streaming, and compares what the server's parsers made of its output."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from serving.evaluation.responses import ChatMessage, ChatResponse, ChoiceFields, MalformedResponseError
from serving.evaluation.server import CHAT, Server

WHOLE, STREAMED, COARSE = "non-streaming", "streaming", "coarsely streamed"
# Several tokens to a chunk, as speculative decoding gives, put a tag and the text around it in one chunk.
_MODE_FIELDS: dict[str, dict[str, int]] = {WHOLE: {}, STREAMED: {}, COARSE: {"stream_interval": 3}}
ALL_MODES = tuple(_MODE_FIELDS)
# A grammar allows unlimited whitespace, which a weak model may repeat forever.
NO_LOOPS = {"frequency_penalty": 1}
_MAX_TOKENS, _MAX_REASONING_TOKENS = 80, 2048


@dataclass
class ChatOutput:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    finish: str | None = None
    tokens: list[int] = field(default_factory=list)

    def add(self, choice: ChoiceFields, message: ChatMessage) -> None:
        self.content += message.get("content") or ""
        self.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
        self.finish = choice.get("finish_reason") or self.finish
        self.tokens += choice.get("token_ids") or []
        for position, call in enumerate(message.get("tool_calls") or ()):
            index, more = call.get("index", position), call.get("function") or {}
            name, arguments = self.calls.get(index, ("", ""))
            self.calls[index] = (name + (more.get("name") or ""), arguments + (more.get("arguments") or ""))

    @property
    def is_finished(self) -> bool:
        return self.finish in ("stop", "tool_calls")

    @property
    def lacks_answer(self) -> bool:
        return not (self.content.strip() or self.calls)

    @property
    def parsed_calls(self) -> list[tuple[str, str]]:
        return [(name, canonical_json(arguments)) for name, arguments in self.calls.values()]

    def shown(self) -> str:
        return repr(" ".join(f"{name}({text})" for name, text in self.calls.values())[:200] or self.content[:200])


def canonical_json(text: str) -> str:
    """Return one spelling for equal JSON values: 1 equals 1.0, but not `true` or "1". Other text is unchanged."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def _chat(server: Server, mode: str, fields: Mapping[str, Any]) -> ChatOutput:
    for tokens in (fields.get("max_tokens", _MAX_TOKENS), _MAX_REASONING_TOKENS):
        output, request = ChatOutput(), {**fields, **_MODE_FIELDS[mode], "max_tokens": tokens, "return_token_ids": True}
        messages = request.pop("messages")
        if mode == WHOLE:
            for choice in server.chat(messages, ChatResponse, **request)["choices"]:
                output.add(choice, choice["message"])
        else:
            for part in (part for chunk in server.chat_events(messages, **request) for part in chunk["choices"]):
                output.add(part, part["delta"])
        if output.finish is None:
            raise MalformedResponseError(CHAT, f"a {mode} response has no `finish_reason`")
        # vLLM reports a call that max_tokens truncated as a finished one.
        if len(output.tokens) >= tokens:
            output.finish = "length"
        if not (output.finish == "length" and output.reasoning):
            break
    return output


def chat_in_modes(server: Server, request: Mapping[str, Any], modes: Sequence[str]) -> dict[str, ChatOutput]:
    with ThreadPoolExecutor(len(modes)) as pool:
        return dict(zip(modes, pool.map(lambda mode: _chat(server, mode, request), modes), strict=True))


def has_answered(server: Server, output: ChatOutput, word: str) -> bool:
    """Whether the model finished an answer, in which a grammar forces `word`. The server may have lost that answer.

    A grammar does not constrain reasoning, so a model may stop there, and may use the word there too.
    """
    if output.is_finished and output.lacks_answer:
        return bool(output.tokens) and server.detokenize(output.tokens).count(word) > output.reasoning.count(word)
    return output.is_finished


def streaming_difference(outputs: Mapping[str, ChatOutput]) -> str | None:
    """Describe how the same tokens were parsed differently. Whitespace around the text is not compared."""
    whole = outputs[WHOLE]
    for mode, other in outputs.items():
        if not (whole.is_finished and other.is_finished and whole.tokens and whole.tokens == other.tokens):
            continue
        for what, one, two in (
            ("calls", whole.parsed_calls, other.parsed_calls),
            ("text", whole.content.strip(), other.content.strip()),
            ("reasoning", whole.reasoning.strip(), other.reasoning.strip()),
        ):
            if one != two:
                return f"The same tokens gave the {what} {one!r:.200} without streaming, and {two!r:.200} when {mode}."
    return None
