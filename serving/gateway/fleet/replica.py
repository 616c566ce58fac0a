"""The gateway's view of one engine."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from time import monotonic
from typing import Literal

from serving.gateway.api.answers import GuardVerdict
from serving.gateway.api.response import EngineResponse
from serving.gateway.wire.addresses import Address
from serving.gateway.wire.engine_client import EngineClient
from serving.gateway.wire.upstream_connection import Pieces, UpstreamConnection
from serving.messages.supervision import Hold

State = Literal["starting", "checking", "serving", "quarantined", "down", "draining", "asleep"]

_POLL_SECONDS = 0.05


class Replica:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.url = str(address)
        self.engine = EngineClient(address)
        # Health checks use separate connections, so that hang detection does not count their responses as progress.
        self.health_client = EngineClient(address)
        self.load = 0
        self.names: set[str] | None = None
        """The model names in its /v1/models, or None until that has been read."""
        self.names_refresh_at = 0.0
        self.max_model_len: int | None = None
        self.metered = False
        """It has Patchbay's middleware, so it reports each request's usage and separates its caches by scope."""
        self.state: State = "starting"
        self.responding = False
        self.hung = False
        self.problem: str | None = None
        self.verdict: GuardVerdict | None = None
        self.health_due = asyncio.Event()
        self.guard_due = asyncio.Event()
        # A response to a user can set this, so its only effect is an earlier known-answer check.
        self.suspected = False
        self.ejections = 0
        self.last_healthy_at = 0.0
        """When the latest health check that it passed was sent."""
        self.timed_out = False
        """It was serving until it stopped responding, and has not been seen to stop or restart."""
        self.answered_wrongly = False
        """It was quarantined, and has not passed since."""
        self.mostly_wrong = False
        """It got more known answers wrong than right, which counts even where the prompts are not confirmed."""
        self.matched_reference = False
        """It has matched the reference since it was last ejected."""
        self.hold: Hold | None = None
        self.phase: str | None = None
        """Its phase, according to its supervisor."""
        self.commit: str | None = None
        """Its checkpoint's commit on the Hub, according to its supervisor."""
        self.checks_running = 0

    @property
    def healthy(self) -> bool:
        return self.responding and not self.hung

    @property
    def quarantine_notice(self) -> str | None:
        """Why it gets no requests, and what the operator can do."""
        if self.state != "quarantined" or not self.verdict:
            return None
        if self.verdict.said.startswith(("HTTP 401:", "HTTP 403:")):
            return f"{self.verdict.describe()}. Set the model's `engine-key` to this engine's API key."
        if self.verdict.said.startswith("HTTP 404:"):
            return f"{self.verdict.describe()}. Check its URL, and that it serves this model's name."
        return (
            f"{self.verdict.describe()}. Check its checkpoint, flags and chat template. If such responses are "
            "expected, as from a base model or random weights, give the model `known-answers` that suit it, or set "
            "`guard: warn` (`patchbay up --guard warn`)."
        )

    @property
    def engine_key(self) -> str | None:
        return self.engine.key

    @property
    def epoch(self) -> int:
        return self.ejections - (not self.healthy)

    def send(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, timeout: float, *, reuse: bool
    ) -> Awaitable[UpstreamConnection]:
        return self.engine.send_once(method, target, headers, body, timeout, reuse=reuse)

    async def get(self, path: str, timeout: float) -> EngineResponse:
        return await self.health_client.fetch(path, timeout)

    def set_hold(self, hold: Hold | None) -> None:
        self.hold = hold
        if hold is None:
            # It has woken or restarted, so the results of earlier checks no longer apply.
            self.responding = self.hung = self.timed_out = self.matched_reference = False
            self.problem = self.verdict = None
            self.health_due.set()

    @contextlib.contextmanager
    def running_check(self) -> Iterator[None]:
        """Mark it busy, so that the supervisor does not put it to sleep: a sleeping engine never responds."""
        self.checks_running += 1
        try:
            yield
        finally:
            self.checks_running -= 1

    def schedule_health_check(self) -> None:
        self.health_due.set()

    def schedule_guard_check(self) -> None:
        self.suspected = True

    async def survives(self, epoch: int, proof_after: float, give_up: float) -> bool:
        while self.ejections == epoch and self.last_healthy_at < proof_after and monotonic() < give_up:
            self.schedule_health_check()
            await asyncio.sleep(_POLL_SECONDS)
        return self.ejections == epoch
