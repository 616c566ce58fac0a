"""One engine, as this process sees it."""

import asyncio
from typing import Literal

from serving.gateway.api.answers import Verdict
from serving.gateway.wire.addresses import Address
from serving.gateway.wire.upstream import EngineClient

State = Literal["starting", "checking", "serving", "quarantined", "down"]


class Replica:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.url = str(address)
        self.engine = EngineClient(address)
        # Health checks have connections of their own, so that their replies do not pass for progress on requests.
        self.monitor = EngineClient(address)
        self.load = 0
        self.state: State = "starting"
        self.responding = False
        self.hung = False
        self.problem: str | None = None
        self.verdict: Verdict | None = None
        self.health_due = asyncio.Event()
        self.guard_due = asyncio.Event()
        # A user's reply can set this, which brings the next known-answer check forward and does nothing else.
        self.suspected = False
        self.ejections = 0
        self.seen_alive = 0.0
        """When the latest health check that it passed was sent."""
        self.lapsed = False
        """It was serving until it went silent, and has not been seen to stop or restart."""
        self.answered_wrongly = False
        """It was quarantined, and has not passed since."""

    @property
    def healthy(self) -> bool:
        return self.responding and not self.hung
