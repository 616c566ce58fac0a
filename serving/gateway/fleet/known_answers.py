"""Asks one replica its model's known answers, and sums up the replies."""

from typing import NamedTuple

from serving.catalog.known_answers import KnownAnswer, KnownAnswers
from serving.gateway.api.answers import (
    GuardVerdict,
    chat_request,
    completion_request,
    is_rejection,
    is_truncated,
    judge,
)
from serving.gateway.api.response import EngineResponse
from serving.gateway.api.routes import CHAT, COMPLETIONS
from serving.gateway.config.schema import Checks
from serving.gateway.fleet.replica import Replica
from serving.gateway.wire.errors import ReadTimeoutError, UpstreamError

_REASONING_TOKENS = 2048


class Result(NamedTuple):
    judgement: GuardVerdict
    """That of the worst reply."""
    right: int
    wrong: int
    """A prompt that the engine rejects, as an embedding model does, is neither right nor wrong."""
    unanswered: int
    """Left when the check ended early, as on a timeout."""


class KnownAnswerCheck:
    def __init__(self, replica: Replica, model: str, answers: KnownAnswers, checks: Checks) -> None:
        self._replica, self._model, self._answers, self._checks = replica, model, answers, checks

    async def run(self) -> Result:
        worst, right, wrong, unanswered = GuardVerdict("passed"), 0, 0, len(self._answers.prompts)
        for prompt in self._answers.prompts:
            missed = False
            try:
                reply = await self._ask(prompt, self._answers.max_tokens)
                if missed := (latest := judge(prompt, reply)).outcome in ("wrong", "degenerate"):
                    # Greedy output can vary with the batch that a request lands in, so one miss proves nothing.
                    reply = await self._ask(prompt, self._second_limit(latest, reply))
                    latest = judge(prompt, reply)
                missed &= not is_rejection(reply)
            except UpstreamError as error:
                latest = GuardVerdict("inconclusive", prompt.ask, str(error))
            unanswered -= missed or latest.outcome != "inconclusive"
            right += latest.outcome == "passed"
            wrong += missed and latest.outcome != "passed"
            if worst.outcome == "passed" or latest.outcome == "degenerate":
                worst = latest
            if latest.outcome in ("degenerate", "inconclusive"):
                break
        return Result(worst, right, wrong, unanswered)

    def _second_limit(self, first: GuardVerdict, reply: EngineResponse) -> int:
        """A reasoning model may need more tokens, unless the limit is confirmed to be enough."""
        needs_more = first.outcome == "wrong" and is_truncated(reply) and not self._answers.confirmed
        return max(self._answers.max_tokens, _REASONING_TOKENS if needs_more else 0)

    async def _ask(self, prompt: KnownAnswer, max_tokens: int) -> EngineResponse:
        model, answers = self._model, self._answers
        reply = await self._post(CHAT.path, chat_request(model, answers, prompt.ask, max_tokens=max_tokens))
        if reply.status != 400 or answers.confirmed:
            return reply
        if b"chat template" in reply.body:
            return await self._post(COMPLETIONS.path, completion_request(model, prompt.ask))
        # The limit may exceed the engine's context. Without one, vLLM stops at the end of the context.
        return await self._post(CHAT.path, chat_request(model, answers, prompt.ask, max_tokens=None))

    async def _post(self, path: str, request: bytes) -> EngineResponse:
        replica, checks = self._replica, self._checks
        reply = await replica.engine.fetch(path, checks.guard_timeout, request)
        if reply.status == 500 and (await replica.monitor.fetch("/health", checks.health_timeout)).status != 200:
            raise ReadTimeoutError("the engine is going down")
        return reply
