"""Asks a server a benchmark's questions, and leaves a reasoning model room to think."""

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
_STREAMS = 32
_ATTEMPTS = 3
# The timeout lets a stream of this speed reach its token limit.
_SLOWEST_TOKENS_PER_SECOND = 2
# vLLM takes no more in a request.
_SERVER_STOPS = 4
# A server with no reasoning parser leaves these in the content. A chat template may have written the first.
_THINK_START, _THINK_END = "<think>", "</think>"
_TRIAL_QUESTION, _TRIAL_TOKENS = [{"role": "user", "content": "What is 17 + 25?"}], 2048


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
    is_cut: bool


class _Output(NamedTuple):
    content: str
    reasoning: str
    hit_the_limit: bool

    @property
    def shows_reasoning(self) -> bool:
        return bool(self.reasoning) or _THINK_END in self.content or self.content.lstrip().startswith(_THINK_START)


@dataclass
class TaskClient:
    server: Server
    max_tokens: int | None = None
    """The user's limit, which replaces all others."""

    def answer_all(self, questions: Sequence[TaskPrompt]) -> list[TaskAnswer]:
        # An executor's threads would hold up the exit after Ctrl-C or an error until their replies came.
        with ThreadPool(_STREAMS) as pool:
            return list(pool.imap(partial(self._answer, reasons=self._reasons), questions))

    @cached_property
    def _reasons(self) -> bool:
        return self._generate(TaskPrompt("", _TRIAL_QUESTION), _TRIAL_TOKENS, []).shows_reasoning

    def _answer(self, question: TaskPrompt, *, reasons: bool) -> TaskAnswer:
        if not reasons:
            limit = self.max_tokens or question.max_tokens or DEFAULT_MAX_TOKENS
            output = self._generate(question, limit, question.stops[:_SERVER_STOPS])
            # Some models reason only about hard questions. An empty reply may have stopped as its reasoning began.
            if output.content.strip() and not output.shows_reasoning:
                return _until_a_stop(output.content, question.stops, output.hit_the_limit)
        # The server would match stop strings inside the reasoning too.
        output = self._generate(question, self.max_tokens or max(DEFAULT_MAX_TOKENS, question.max_tokens or 0), [])
        reasoning_ended = bool(output.reasoning) or _THINK_END in output.content
        if output.hit_the_limit and not reasoning_ended and (reasons or output.shows_reasoning):
            return TaskAnswer("", is_cut=True)
        text = output.content if output.reasoning else output.content.rpartition(_THINK_END)[2]
        return _until_a_stop(text.lstrip(), question.stops, output.hit_the_limit)

    def _generate(self, question: TaskPrompt, max_tokens: int, stops: list[str]) -> _Output:
        server = replace(self.server, timeout=self.server.timeout + max_tokens / _SLOWEST_TOKENS_PER_SECOND)
        ask = partial(_ask, server, question.messages, **{**question.fields, **server.chat_fields, "stop": stops})
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(CouldNotTellError):
                return ask(max_tokens=max_tokens)
        return ask(max_tokens=max_tokens)


def _ask(server: Server, messages: list[dict[str, Any]], /, **fields: Any) -> _Output:
    try:
        reply = server.chat(messages, ChatResponse, **fields)
    except HttpStatusError as error:
        if error.status != 400:
            raise
        # vLLM rejects a limit that the context has no room for. With none, it uses the room that there is.
        reply = server.chat(messages, ChatResponse, **fields | {"max_tokens": None})
    choice = reply["choices"][0]
    if not (finish := choice.get("finish_reason")) or finish in ("abort", "error"):
        raise MalformedResponseError(CHAT, f"an answer's `finish_reason` is {finish!r}")
    message = choice["message"]
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return _Output(message.get("content") or "", reasoning, finish == "length")


def _until_a_stop(text: str, stops: Sequence[str], hit_the_limit: bool) -> TaskAnswer:
    ends = [text.index(stop) for stop in stops if stop in text]
    return TaskAnswer(text[: min(ends, default=None)], is_cut=hit_the_limit and not ends)
