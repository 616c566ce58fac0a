"""The interface between `dispatch` and the HTTP and WebSocket transports."""

from abc import ABC, abstractmethod
from time import monotonic

from serving.gateway.api.response import EngineResponse
from serving.gateway.api.usage import Usage
from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.request import RequestContext, random_id
from serving.gateway.wire.upstream_connection import Pieces


class Attempt(ABC):
    """One attempt to serve a request on one replica.

    `open` does everything that still allows a retry on another replica. `relay` commits to this replica.
    """

    def __init__(self, request: RequestContext, replica: Destination) -> None:
        self.request = request
        self.replica = replica
        self.usage_id = random_id()
        self.started = monotonic()
        self.metered = replica.metered
        self.status = 0
        """The response's HTTP status. It stays 0 until `relay` is called."""
        self.metered_usage: Usage | None = None
        """The final token counts, if the engine sent them in a response header."""

    @abstractmethod
    async def open(self, lines: bytes, body: Pieces) -> EngineResponse | None:
        """Send the request with these header lines. Returns the response if it is a retryable error, or else None."""

    @abstractmethod
    async def relay(self, *, hold_end: bool) -> None:
        """Pass the response to the sink. With `hold_end`, the last events are held back until `finish`."""

    @abstractmethod
    def close(self) -> None:
        """Release the upstream connection, which makes the engine abort any unfinished generation."""

    @abstractmethod
    def finish(self) -> None:
        """Pass the sink whatever `relay` held back."""

    @abstractmethod
    def forward(self, error: EngineResponse) -> None:
        """Send the client the error that `open` returned, since no other replica will be tried."""

    @abstractmethod
    def reported_usage(self) -> tuple[Usage | None, bool]:
        """Returns the usage in the response body, and whether it covers the whole request."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the engine has finished the response, successfully or with an error event."""

    @property
    def is_event_stream(self) -> bool:
        return False

    def error_event(self) -> tuple[int, str] | None:
        """Returns the status and error code to log if the engine ended its stream with an error event."""
        return None

    def progress(self) -> tuple[int, float]:
        """Returns an upper bound on the tokens that the client has seen, and when the last one arrived."""
        return 0, self.started

    def response_id(self) -> str | None:
        return None

    def tail(self) -> bytes:
        """Returns the last bytes of the response."""
        return b""
