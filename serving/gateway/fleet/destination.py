"""All that the relay knows of a replica. Its states and its checks stay in the fleet."""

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
        """Numbers the stretch of service in which it took its latest requests."""

    def send(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, timeout: float, *, reuse: bool
    ) -> Awaitable[UpstreamConnection]:
        """Deliver a client's request, once."""

    async def get(self, path: str, timeout: float) -> EngineResponse:
        """A GET that does not pass for progress on requests."""

    def schedule_health_check(self) -> None:
        """Bring its next health check forward."""

    def schedule_guard_check(self) -> None:
        """Bring its next known-answer check forward."""

    async def survives(self, epoch: int, proof_after: float, give_up: float) -> bool:
        """Wait for that life to end, or for a health check sent after `proof_after` to pass."""
