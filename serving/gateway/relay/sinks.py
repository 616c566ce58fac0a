"""Where `dispatch` puts a reply. Whoever made the sink ends the reply, or reports the `Refusal` that was raised."""

from abc import abstractmethod

from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import SsePassthrough
from serving.gateway.wire.upstream_connection import UpstreamConnection


class ResponseSink:
    """Takes the reply to an HTTP request. `lines` are the engine's header lines."""

    __slots__ = ()

    @abstractmethod
    def send(self, status: int, lines: bytes, body: bytes) -> None:
        """A whole reply."""

    @abstractmethod
    async def begin(self, status: int, lines: bytes, first: bytes, events: EventStream | None) -> None:
        """Start a reply that `write` continues. With `events`, each write is of whole server-sent events."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def attach(self, upstream: UpstreamConnection | None) -> None:
        """The connection to pause while the sink is full."""

    @abstractmethod
    def passthrough(self, events: EventStream) -> SsePassthrough | None:
        """A way for plain events to skip parsing and `write`."""


class WebSocketSink:
    """The client's end of a WebSocket session."""

    __slots__ = ()

    @abstractmethod
    async def accept(self) -> None: ...

    @abstractmethod
    async def send(self, message: str | bytes) -> None: ...

    @abstractmethod
    async def receive(self) -> str | bytes | int:
        """The next message, or the code with which the client closed. Raises `Refusal` if it may send no more."""

    @abstractmethod
    def close(self, code: int, reason: str) -> None:
        """The engine closed the session in this way."""


Sink = ResponseSink | WebSocketSink
