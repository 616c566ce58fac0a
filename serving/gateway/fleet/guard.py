"""The guard: checks that a replica gives its model's known answers and matches the reference log-probabilities."""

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


class KnownAnswerResult(NamedTuple):
    verdict: GuardVerdict
    """The verdict on the worst response."""
    right: int
    wrong: int
    """A prompt that the engine rejects, as an embedding model does, is neither right nor wrong."""
    unanswered: int
    """Prompts that remained when the check ended early, as on a timeout."""


class KnownAnswerCheck:
    """Sends each known-answer prompt to one replica, and tallies the responses."""

    def __init__(self, replica: Replica, model: str, answers: KnownAnswers, checks: Checks) -> None:
        self._replica, self._model, self._answers, self._checks = replica, model, answers, checks

    async def run(self) -> KnownAnswerResult:
        worst, right, wrong, unanswered = GuardVerdict("passed"), 0, 0, len(self._answers.prompts)
        for prompt in self._answers.prompts:
            missed = False
            try:
                response = await self._ask(prompt, self._answers.max_tokens)
                if missed := (latest := judge(prompt, response)).outcome in ("wrong", "degenerate"):
                    # Greedy output can vary with the batch that a request lands in, so one miss proves nothing.
                    response = await self._ask(prompt, self._retry_max_tokens(latest, response))
                    latest = judge(prompt, response)
                missed &= not is_rejection(response)
            except UpstreamError as error:
                latest = GuardVerdict("inconclusive", prompt.ask, str(error))
            unanswered -= missed or latest.outcome != "inconclusive"
            right += latest.outcome == "passed"
            wrong += missed and latest.outcome != "passed"
            if worst.outcome == "passed" or latest.outcome == "degenerate":
                worst = latest
            if latest.outcome in ("degenerate", "inconclusive"):
                break
        return KnownAnswerResult(worst, right, wrong, unanswered)

    def _retry_max_tokens(self, first: GuardVerdict, response: EngineResponse) -> int:
        """Returns max_tokens for the retry. A reasoning model may need more, unless the limit is confirmed."""
        needs_more = first.outcome == "wrong" and is_truncated(response) and not self._answers.confirmed
        return max(self._answers.max_tokens, _REASONING_TOKENS if needs_more else 0)

    async def _ask(self, prompt: KnownAnswer, max_tokens: int) -> EngineResponse:
        model, answers = self._model, self._answers
        response = await self._post(CHAT.path, chat_request(model, answers, prompt.ask, max_tokens=max_tokens))
        if response.status != 400 or answers.confirmed:
            return response
        if b"chat template" in response.body:
            return await self._post(COMPLETIONS.path, completion_request(model, prompt.ask))
        # The limit may exceed the engine's context. Without one, vLLM stops at the end of the context.
        return await self._post(CHAT.path, chat_request(model, answers, prompt.ask, max_tokens=None))

    async def _post(self, path: str, request: bytes) -> EngineResponse:
        replica, checks = self._replica, self._checks
        response = await replica.engine.fetch(path, checks.guard_timeout, request)
        if (
            response.status == 500
            and (await replica.health_client.fetch("/health", checks.health_timeout)).status != 200
        ):
            raise ReadTimeoutError("the engine is shutting down")
        return response


class Guard:
    """Checks one replica periodically, and sooner when asked, and records the verdict on it."""

    def __init__(self, pool: Pool, replica: Replica, checks: Callable[[], Checks], metrics: Metrics) -> None:
        self._pool = pool
        self._replica = replica
        self._checks = checks
        self._metrics = metrics
        self._warned_scoring_failed = False

    async def run(self) -> None:
        replica, checked_at = self._replica, monotonic()
        settled = False
        while True:
            checks = self._checks()
            due = await wait_for_event(replica.guard_due, min(checks.guard_recheck, checks.guard_interval) / 4)
            # However many responses look degenerate, a replica is checked at most once per guard-recheck.
            soon = replica.suspected or not settled
            wait = min(checks.guard_recheck, checks.guard_interval) if soon else checks.guard_interval
            if (
                (due or monotonic() - checked_at >= wait)
                and replica.healthy
                and not replica.hold
                and self._pool.guarded
            ):
                replica.suspected = False
                with replica.running_check():
                    settled = await self._check()
                checked_at = monotonic()

    async def _check(self) -> bool:
        """Run one check and record the verdict. Returns whether the next check can wait the full interval."""
        pool, replica = self._pool, self._replica
        answers, reference, ejections = pool.config.known_answers, pool.config.reference, replica.ejections
        verdict, right, wrong, unanswered = await KnownAnswerCheck(replica, pool.name, answers, self._checks()).run()
        answers_passed = verdict.outcome == "passed"
        # Unconfirmed known answers can be wrong on a correct replica, so drift is checked then too.
        drift = await self._check_drift(reference) if reference and verdict.outcome in ("passed", "wrong") else None
        if replica.ejections != ejections or (pool.config.known_answers, pool.config.reference) != (answers, reference):
            return False
        if replica.state == "serving":
            right += unanswered  # It may only be busy.
        # A replica that has failed before needs at least one right answer to be cleared.
        replica.mostly_wrong = wrong > right or (replica.mostly_wrong and not right)
        if drift:
            verdict = self._combine_verdicts(verdict, drift)
        self._metrics.guard_checks[pool.name, verdict.outcome] += 1
        previous = replica.verdict.outcome if replica.verdict else None
        if verdict.outcome not in ("passed", previous):
            log("guard", "warning", model=pool.name, replica=replica.url, **verdict._asdict())
        if verdict.outcome != "inconclusive" or previous is None:
            replica.verdict = verdict
        pool.has_passed_guard |= answers_passed
        pool.refresh()
        return verdict.outcome != "inconclusive" and replica.state == "serving"

    def _combine_verdicts(self, verdict: GuardVerdict, drift: GuardVerdict) -> GuardVerdict:
        """Returns the overall verdict, given those on the known answers and on drift."""
        pool, replica = self._pool, self._replica
        replica.matched_reference |= drift.outcome == "passed"
        if drift.outcome == "inconclusive":
            if not self._warned_scoring_failed:
                log("guard", "warning", model=pool.name, replica=replica.url, **drift._asdict())
            self._warned_scoring_failed = True
            # An engine that cannot score is judged on its answers, but they do not clear one that has drifted.
            if replica.verdict and replica.verdict.outcome == "drifted" and not replica.mostly_wrong:
                return replica.verdict
            return verdict if pool.config.known_answers.prompts else drift
        if drift.outcome == "passed" or (verdict.outcome == "wrong" and pool.counts_wrong_answers(replica)):
            return verdict
        return drift

    async def _check_drift(self, reference: Reference) -> GuardVerdict:
        # Rounding depends on the batch that a request lands in, so one miss proves nothing.
        for _ in range(2):
            request = drift_request(self._pool.name, reference)
            try:
                response = await self._replica.engine.fetch(COMPLETIONS.path, self._checks().guard_timeout, request)
            except UpstreamError as error:
                return scoring_failed(str(error))
            if (verdict := judge_drift(reference, response)).outcome != "drifted":
                break
        return verdict
