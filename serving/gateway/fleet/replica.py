"""One engine, as this process sees it."""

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
        # Health checks have connections of their own, so that their replies do not pass for progress on requests.
        self.monitor = EngineClient(address)
        self.load = 0
        self.names: set[str] | None = None
        """The values of `model` that it lists, once it has said."""
        self.names_due = 0.0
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
        # A user's reply can set this, which brings the next known-answer check forward and does nothing else.
        self.suspected = False
        self.ejections = 0
        self.last_healthy_at = 0.0
        """When the latest health check that it passed was sent."""
        self.lapsed = False
        """It was serving until it went silent, and has not been seen to stop or restart."""
        self.answered_wrongly = False
        """It was quarantined, and has not passed since."""
        self.mostly_wrong = False
        """It got more known answers wrong than right, which counts even where the prompts are not confirmed."""
        self.has_matched = False
        """It has matched the reference since it was last ejected."""
        self.hold: Hold | None = None
        self.phase: str | None = None
        """What its supervisor says that it is doing."""
        self.commit: str | None = None
        """Of its checkpoint on the hub, as its supervisor says."""
        self.checks_running = 0

    @property
    def healthy(self) -> bool:
        return self.responding and not self.hung

    @property
    def quarantine_notice(self) -> str | None:
        """Why it gets no requests, and what the operator can do."""
        if self.state != "quarantined" or not self.verdict:
            return None
        return (
            f"{self.verdict.describe()}. Check its checkpoint, flags and chat template. If such replies are expected, "
            "as from a base model or random weights, give the model `known-answers` that suit it, or set `guard: warn` "
            "(`patchbay up --guard warn`)."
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
        return await self.monitor.fetch(path, timeout)

    def set_hold(self, hold: Hold | None) -> None:
        self.hold = hold
        if hold is None:
            # Its weights have moved or its process is new, so nothing that was known of it still counts.
            self.responding = self.hung = self.lapsed = self.has_matched = False
            self.problem = self.verdict = None
            self.health_due.set()

    @contextlib.contextmanager
    def being_checked(self) -> Iterator[None]:
        """A request to a sleeping engine is never answered, so it must not fall asleep meanwhile."""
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
