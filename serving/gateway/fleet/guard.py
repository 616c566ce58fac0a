"""Asks one replica its model's known answers, and sums up the replies."""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from serving.catalog.known_answers import KnownAnswer, KnownAnswers
from serving.catalog.references import Reference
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
from serving.gateway.api.scoring import drift_request, judge_drift, scoring_failed
from serving.gateway.config.schema import Checks
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.replica import Replica
from serving.gateway.logs import log
from serving.gateway.wire.deadline import wait_for_event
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


class Guard:
    def __init__(self, pool: Pool, replica: Replica, checks: Callable[[], Checks], metrics: Metrics) -> None:
        self._pool = pool
        self._replica = replica
        self._checks = checks
        self._metrics = metrics
        self._said_unscored = False

    async def run(self) -> None:
        replica, checked = self._replica, monotonic()
        settled = False
        while True:
            checks = self._checks()
            due = await wait_for_event(replica.guard_due, min(checks.guard_recheck, checks.guard_interval) / 4)
            # However many replies look degenerate, a replica is checked at most once in each guard-recheck.
            soon = replica.suspected or not settled
            wait = min(checks.guard_recheck, checks.guard_interval) if soon else checks.guard_interval
            if (due or monotonic() - checked >= wait) and replica.healthy and not replica.hold and self._pool.guarded:
                replica.suspected = False
                with replica.being_checked():
                    settled = await self._examine()
                checked = monotonic()

    async def _examine(self) -> bool:
        """Ask every prompt and record the judgement. Returns whether the next check can wait the full interval."""
        pool, replica = self._pool, self._replica
        answers, reference, ejections = pool.config.known_answers, pool.config.reference, replica.ejections
        judgement, right, wrong, unanswered = await KnownAnswerCheck(replica, pool.name, answers, self._checks()).run()
        answered = judgement.outcome == "passed"
        # Answers that are not trusted yet may be wrong for no fault of the replica.
        drift = await self._score(reference) if reference and judgement.outcome in ("passed", "wrong") else None
        if replica.ejections != ejections or (pool.config.known_answers, pool.config.reference) != (answers, reference):
            return False
        if replica.state == "serving":
            right += unanswered  # It may only be busy.
        # One right answer is the least that clears a replica which has failed before.
        replica.mostly_wrong = wrong > right or (replica.mostly_wrong and not right)
        if drift:
            judgement = self._with_drift(judgement, drift)
        self._metrics.guard_checks[pool.name, judgement.outcome] += 1
        previous = replica.verdict.outcome if replica.verdict else None
        if judgement.outcome not in ("passed", previous):
            log("guard", "warning", model=pool.name, replica=replica.url, **judgement._asdict())
        if judgement.outcome != "inconclusive" or previous is None:
            replica.verdict = judgement
        pool.seen_to_pass |= answered
        pool.refresh()
        return judgement.outcome != "inconclusive" and replica.state == "serving"

    def _with_drift(self, judgement: GuardVerdict, drift: GuardVerdict) -> GuardVerdict:
        pool, replica = self._pool, self._replica
        replica.has_matched |= drift.outcome == "passed"
        if drift.outcome == "inconclusive":
            if not self._said_unscored:
                log("guard", "warning", model=pool.name, replica=replica.url, **drift._asdict())
            self._said_unscored = True
            # An engine that cannot score is judged on its answers, but they do not clear one that has drifted.
            if replica.verdict and replica.verdict.outcome == "drifted" and not replica.mostly_wrong:
                return replica.verdict
            return judgement if pool.config.known_answers.prompts else drift
        if drift.outcome == "passed" or (judgement.outcome == "wrong" and pool.counts_wrong_answers(replica)):
            return judgement
        return drift

    async def _score(self, reference: Reference) -> GuardVerdict:
        # Rounding depends on the batch that a request lands in, so one miss proves nothing.
        for _ in range(2):
            request = drift_request(self._pool.name, reference)
            try:
                reply = await self._replica.engine.fetch(COMPLETIONS.path, self._checks().guard_timeout, request)
            except UpstreamError as error:
                return scoring_failed(str(error))
            if (judgement := judge_drift(reference, reply)).outcome != "drifted":
                break
        return judgement
