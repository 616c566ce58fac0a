"""The interface through which the relay uses a replica. Replica states and checks stay inside the fleet."""

from collections.abc import Awaitable
from typing import Protocol

from serving.gateway.api.response import EngineResponse
from serving.gateway.wire.addresses import Address
from serving.gateway.wire.upstream_connection import Pieces, UpstreamConnection


class Destination(Protocol):
    @property
    def url(self) -> str: ...
    @property
    def address(self) -> Address: ...
    @property
    def engine_key(self) -> str | None: ...
    @property
    def healthy(self) -> bool: ...
    @property
    def suspected(self) -> bool: ...
    @property
    def metered(self) -> bool: ...

    @property
    def epoch(self) -> int:
        """The number of ejections before it took its latest requests. Identifies one period in service."""

    def send(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, timeout: float, *, reuse: bool
    ) -> Awaitable[UpstreamConnection]:
        """Send a client's request, with no retry."""

    async def get(self, path: str, timeout: float) -> EngineResponse:
        """Send a GET whose response does not count as progress for hang detection."""

    def schedule_health_check(self) -> None:
        """Run its next health check now."""

    def schedule_guard_check(self) -> None:
        """Run its next known-answer check within `guard-recheck`."""

    async def survives(self, epoch: int, proof_after: float, give_up: float) -> bool:
        """Returns whether it is still in `epoch`.

        Waits until it is ejected, a health check sent after `proof_after` passes, or the time reaches `give_up`.
        """
