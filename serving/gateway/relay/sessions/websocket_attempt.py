"""An attempt over a WebSocket: connects to one replica and relays messages in both directions."""

import contextlib
import operator
from collections.abc import Callable

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode

from serving.gateway.api.errors import ApiError
from serving.gateway.api.json_body import MIB
from serving.gateway.api.response import EngineResponse
from serving.gateway.api.usage import NO_USAGE, Usage, find_usage
from serving.gateway.config.schema import GatewayConfig
from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.attempt import Attempt
from serving.gateway.relay.metering import follow_usage
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.sessions.speech_timing import SpeechTimer
from serving.gateway.relay.sinks import WebSocketSink
from serving.gateway.tasks import spawn
from serving.gateway.wire.cycle import header_pairs
from serving.gateway.wire.engine_client import tls_context
from serving.gateway.wire.errors import ConnectRefusedError, OutOfDescriptorsError, UnreachableError, UpstreamError
from serving.gateway.wire.unauthenticated import OUT_OF_DESCRIPTORS
from serving.gateway.wire.upstream_connection import Pieces

_UPDATE_SECONDS = 1


def _is_valid_close_code(code: int) -> bool:
    return code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000


class WebSocketAttempt(Attempt):
    """A session can last indefinitely, so `count` is called with its running total as that grows."""

    def __init__(
        self,
        request: RequestContext,
        replica: Destination,
        sink: WebSocketSink,
        config: GatewayConfig,
        count: Callable[[Usage], None],
        timer: SpeechTimer,
    ) -> None:
        super().__init__(request, replica)
        self._sink = sink
        self._config = config
        self._count = count
        self._timer = timer
        self._engine: ClientConnection | None = None
        self._usage = NO_USAGE
        self._error: ApiError | None = None
        self._closed = False

    async def open(self, lines: bytes, body: Pieces) -> EngineResponse | None:
        try:
            self._engine = await self._connect(lines)
        except InvalidStatus as error:
            if (status := error.response.status_code) >= 500:
                raise UpstreamError(f"the engine returned HTTP {status}") from None
            message = f"The engine of '{self.request.model}' does not serve {self.request.path}."
            raise ApiError(404, "unknown_route", message) from None
        except ConnectionRefusedError:
            raise ConnectRefusedError("the connection was refused") from None
        except (OSError, WebSocketException) as error:
            exhausted = isinstance(error, OSError) and error.errno in OUT_OF_DESCRIPTORS
            raise (OutOfDescriptorsError if exhausted else UnreachableError)("the session did not start") from None
        return None

    def _connect(self, lines: bytes) -> connect:
        config, replica, name = self._config, self.replica, self.replica.address.tls_name
        headers = [(field.decode(), value.decode()) for field, value in header_pairs(lines) if value.isascii()]
        if replica.engine_key:
            headers.append(("authorization", f"Bearer {replica.engine_key}"))
        return connect(
            replica.url.replace("http", "ws", 1) + self.request.target().decode(errors="replace"),
            additional_headers=headers,
            proxy=None,
            compression=None,
            open_timeout=config.timeouts.connect + config.checks.health_timeout,
            close_timeout=1,
            max_size=int(config.limits.body_mib * MIB),
            max_queue=4,
            ssl=tls_context() if name else None,
            server_hostname=name,
        )

    async def relay(self, *, hold_end: bool) -> None:
        engine, self.status = self._engine, 101
        assert engine
        self._count(NO_USAGE)
        await self._sink.accept()
        tasks = [spawn(self._forward_to_engine(engine)), *([spawn(self._follow_usage())] if self.metered else [])]
        try:
            with contextlib.suppress(ConnectionClosed):
                async for message in engine:
                    self._record_usage(message)
                    self._timer.from_engine(message)
                    await self._sink.send(message)
        finally:
            for task in tasks:
                task.cancel()
        code = CloseCode.NORMAL_CLOSURE if engine.close_code == CloseCode.NO_STATUS_RCVD else engine.close_code or 0
        if self._error:
            raise self._error
        if not _is_valid_close_code(code):
            raise UpstreamError("the connection to the engine was lost")
        self._closed = True
        self._sink.close(code, engine.close_reason or "")

    async def _forward_to_engine(self, engine: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            try:
                while not isinstance(message := await self._sink.receive(), int):
                    self._timer.from_client(message)
                    await engine.send(message)
                    del message
                code = message
            except ApiError as error:
                self._error, code = error, 0
            await engine.close(code if _is_valid_close_code(code) else CloseCode.GOING_AWAY)

    async def _follow_usage(self) -> None:
        with contextlib.suppress(UpstreamError):
            await follow_usage(self.replica, self.usage_id, _UPDATE_SECONDS, self._count)

    def _record_usage(self, message: str | bytes) -> None:
        if isinstance(message, str) and '"usage":' in message and (usage := find_usage(message.encode())):
            self._usage = Usage(*map(operator.add, usage, self._usage))
            self._count(self._usage)

    def close(self) -> None:
        if self._engine:
            self._engine.transport.abort()

    def finish(self) -> None:
        """Do nothing, since no message is held back."""

    def forward(self, error: EngineResponse) -> None:
        raise AssertionError("A session that does not start raises its failure.")

    def reported_usage(self) -> tuple[Usage | None, bool]:
        return self._usage, True

    @property
    def has_ended(self) -> bool:
        return self._closed
