"""Sends a benchmark's prompts to a server, with enough tokens for a reasoning model to finish reasoning."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from serving.errors import CouldNotTellError
from serving.evaluation.responses import ChatResponse, MalformedResponseError
from serving.evaluation.server import CHAT, HttpStatusError, Server

DEFAULT_MAX_TOKENS = 32768
_CONCURRENCY = 32
_MAX_ATTEMPTS = 3
# The timeout lets a stream of this speed reach its token limit.
_MIN_TOKENS_PER_SECOND = 2
# vLLM's limit for one request.
_MAX_STOP_STRINGS = 4
# A server with no reasoning parser leaves these in the content. A chat template may have written the first.
_THINK_START, _THINK_END = "<think>", "</think>"
_DETECTION_PROMPT, _DETECTION_TOKENS = [{"role": "user", "content": "What is 17 + 25?"}], 2048


@dataclass(frozen=True)
class TaskPrompt:
    task: str
    messages: list[dict[str, Any]]
    stops: list[str] = field(default_factory=list)
    max_tokens: int | None = None
    """The task's own limit, which is meant for an answer with no reasoning before it."""
    fields: dict[str, Any] = field(default_factory=dict)


class TaskAnswer(NamedTuple):
    text: str
    truncated: bool


class _Generation(NamedTuple):
    content: str
    reasoning: str
    hit_limit: bool

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning) or _THINK_END in self.content or self.content.lstrip().startswith(_THINK_START)


@dataclass
class TaskClient:
    server: Server
    max_tokens: int | None = None
    """The user's limit, which replaces all others."""

    def answer_all(self, prompts: Sequence[TaskPrompt]) -> list[TaskAnswer]:
        # An executor's threads would delay the exit after Ctrl-C or an error until their requests finished.
        with ThreadPool(_CONCURRENCY) as pool:
            return list(pool.imap(partial(self._answer, reasoning_model=self._is_reasoning_model), prompts))

    @cached_property
    def _is_reasoning_model(self) -> bool:
        return self._generate(TaskPrompt("", _DETECTION_PROMPT), _DETECTION_TOKENS, []).has_reasoning

    def _answer(self, prompt: TaskPrompt, *, reasoning_model: bool) -> TaskAnswer:
        if not reasoning_model:
            limit = self.max_tokens or prompt.max_tokens or DEFAULT_MAX_TOKENS
            output = self._generate(prompt, limit, prompt.stops[:_MAX_STOP_STRINGS])
            # Some models reason only on hard prompts. An empty response may have hit a stop string in reasoning.
            if output.content.strip() and not output.has_reasoning:
                return _cut_at_stop(output.content, prompt.stops, output.hit_limit)
        # The server would match stop strings inside the reasoning too.
        output = self._generate(prompt, self.max_tokens or max(DEFAULT_MAX_TOKENS, prompt.max_tokens or 0), [])
        reasoning_ended = bool(output.reasoning) or _THINK_END in output.content
        if output.hit_limit and not reasoning_ended and (reasoning_model or output.has_reasoning):
            return TaskAnswer("", truncated=True)
        text = output.content if output.reasoning else output.content.rpartition(_THINK_END)[2]
        return _cut_at_stop(text.lstrip(), prompt.stops, output.hit_limit)

    def _generate(self, prompt: TaskPrompt, max_tokens: int, stops: list[str]) -> _Generation:
        server = replace(self.server, timeout=self.server.timeout + max_tokens / _MIN_TOKENS_PER_SECOND)
        send = partial(_chat, server, prompt.messages, **{**prompt.fields, **server.chat_fields, "stop": stops})
        for _ in range(_MAX_ATTEMPTS - 1):
            with contextlib.suppress(CouldNotTellError):
                return send(max_tokens=max_tokens)
        return send(max_tokens=max_tokens)


def _chat(server: Server, messages: list[dict[str, Any]], /, **fields: Any) -> _Generation:
    try:
        response = server.chat(messages, ChatResponse, **fields)
    except HttpStatusError as error:
        if error.status != 400:
            raise
        # vLLM rejects a max_tokens that exceeds the context. Without one, it generates until the context is full.
        response = server.chat(messages, ChatResponse, **fields | {"max_tokens": None})
    choice = response["choices"][0]
    if not (finish := choice.get("finish_reason")) or finish in ("abort", "error"):
        raise MalformedResponseError(CHAT, f"`finish_reason` is {finish!r}")
    message = choice["message"]
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return _Generation(message.get("content") or "", reasoning, finish == "length")


def _cut_at_stop(text: str, stops: Sequence[str], hit_limit: bool) -> TaskAnswer:
    ends = [text.index(stop) for stop in stops if stop in text]
    return TaskAnswer(text[: min(ends, default=None)], truncated=hit_limit and not ends)
