"""One attempt on one replica, as `dispatch` sees it."""

from abc import ABC, abstractmethod
from time import monotonic

from serving.gateway.api.response import EngineResponse
from serving.gateway.api.usage import Usage
from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.request import RequestContext, random_id
from serving.gateway.wire.upstream_connection import Pieces


class Attempt(ABC):
    """`open` goes as far as it can while another replica could still take over. `relay` commits to this one."""

    def __init__(self, request: RequestContext, replica: Destination) -> None:
        self.request = request
        self.replica = replica
        self.usage_id = random_id()
        self.started = monotonic()
        self.metered = replica.metered
        self.status = 0
        """Of the reply, once it has been committed to."""
        self.metered_usage: Usage | None = None
        """The final counts, if they came with the reply's headers."""

    @abstractmethod
    async def open(self, lines: bytes, body: Pieces) -> EngineResponse | None:
        """Returns an error that another replica might not give."""

    @abstractmethod
    async def relay(self, *, hold_end: bool) -> None:
        """Pass the reply to the sink. With `hold_end`, its end is left for `finish`."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the engine, which aborts what it is still generating."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def forward(self, error: EngineResponse) -> None:
        """Pass on what `open` returned, since no other replica will be tried."""

    @abstractmethod
    def reported_usage(self) -> tuple[Usage | None, bool]:
        """The usage in the reply itself, and whether that is of the whole request."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the engine has said how the reply turned out."""

    @property
    def is_event_stream(self) -> bool:
        return False

    def error_event(self) -> tuple[int, str] | None:
        """The status and the code under which to log a stream that the engine ended with an error."""
        return None

    def progress(self) -> tuple[int, float]:
        """The most tokens that the client can have seen, and when the last arrived."""
        return 0, self.started

    def response_id(self) -> str | None:
        return None

    def tail(self) -> bytes:
        """The end of the reply."""
        return b""
