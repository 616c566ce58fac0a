"""The interfaces that `dispatch` writes to. The sink's creator ends the response, or reports a raised `ApiError`."""

from abc import abstractmethod

from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import SsePassthrough
from serving.gateway.wire.upstream_connection import UpstreamConnection


class ResponseSink:
    """Receives the response to an HTTP request. `lines` are the engine's header lines."""

    __slots__ = ()

    @abstractmethod
    def send(self, status: int, lines: bytes, body: bytes) -> None:
        """Send a complete response."""

    @abstractmethod
    async def begin(self, status: int, lines: bytes, first: bytes, events: EventStream | None) -> None:
        """Start a response that `write` continues. With `events`, each write holds complete server-sent events."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def attach(self, upstream: UpstreamConnection | None) -> None:
        """Set the upstream connection to pause while the sink is full, or clear it."""

    @abstractmethod
    def passthrough(self, events: EventStream) -> SsePassthrough | None:
        """Returns the fast path on which ordinary token events skip parsing and `write`, if the sink has one."""


class WebSocketSink:
    """The client's end of a WebSocket session."""

    __slots__ = ()

    @abstractmethod
    async def accept(self) -> None: ...

    @abstractmethod
    async def send(self, message: str | bytes) -> None: ...

    @abstractmethod
    async def receive(self) -> str | bytes | int:
        """Returns the next message or the client's close code. Raises `ApiError` if the key may send no more."""

    @abstractmethod
    def close(self, code: int, reason: str) -> None:
        """Record the engine's close code and reason."""


Sink = ResponseSink | WebSocketSink
