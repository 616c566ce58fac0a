"""A keep-alive HTTP/1.1 client towards one engine.

It is written on httptools because a general client costs more per request than all the rest of the gateway.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, cast

import httptools

from serving.gateway.api.refusals import Headers
from serving.gateway.logs import log_seldom
from serving.gateway.wire.addresses import Address, look_up
from serving.gateway.wire.deadline import Deadline
from serving.gateway.wire.strangers import OUT_OF_DESCRIPTORS

_IDLE_SECONDS = 4  # vLLM closes an idle connection after 5
_IDLE_CONNECTIONS = 256
_STALE_SECONDS = 1
_FETCH_LIMIT = 64 * 2**20


class UpstreamError(Exception):
    """The exchange with an engine failed."""


class UnreachableError(UpstreamError):
    """No connection was made, so the engine never saw the request."""


class GoneError(UnreachableError):
    """Nothing listens there."""


class ExhaustedError(UnreachableError):
    """The gateway has no descriptor left, which says nothing of the engine."""


class StaleError(UpstreamError):
    """A reused connection closed at once, without a byte. The engine may have been closing it, or may have died."""


class StalledError(UpstreamError):
    """The engine went silent."""


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Read its reply with `read`, or have it pushed with `pour`."""

    def __init__(self, client: "EngineClient") -> None:
        self._client = client
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._silence = Deadline(self._give_up)
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Callable[[bytes], None] | None = None
        self._chunks: list[bytes] = []
        self._error: UpstreamError | None = None
        self._busy = self._paused = self._reusable = False
        self._patience = 0.0
        self.reads = 0
        self.status = 0
        self.headers: Headers = []
        self.complete = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._silence.close()
        self._parser = None
        framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        if self.status and not framed and exc is None and not self._error:
            self.complete = True
        self.fail(UpstreamError("the engine closed the connection"))

    def data_received(self, data: bytes) -> None:
        if not self._busy or self._parser is None:
            self._transport.abort()
            return
        self.reads += 1
        self._client.reads += 1
        self._silence.set(self._patience)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(UpstreamError("the engine's reply is not HTTP"))
        if self._sink is None:
            if not self._wake() and not self.complete:
                self.pause()
            return
        if self._chunks:
            try:
                self._sink(self._take())
            except UpstreamError as error:
                self.fail(error)
        if self.complete:
            self._wake()

    def on_message_begin(self) -> None:
        if self.complete:
            raise UpstreamError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._reusable = status, self._parser.should_keep_alive()
        else:
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    @property
    def closed(self) -> bool:
        return self._error is not None

    def fail(self, error: UpstreamError) -> None:
        self._error = self._error or error
        self._transport.abort()
        self._wake()

    def _give_up(self) -> None:
        self.fail(StalledError(f"the engine sent nothing for {self._patience:g} s"))

    def _wake(self) -> bool:
        if self._waiter is None or self._waiter.done():
            return False
        self._waiter.set_result(None)
        return True

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise type(self._error)(*self._error.args)
        self._waiter = self._client.loop.create_future()
        return self._waiter

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def set_patience(self, seconds: float) -> None:
        """How long the engine may stay silent."""
        self._patience = seconds
        if not self._paused and not self._error:
            self._silence.set(seconds)

    def pause(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._silence.clear()
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._paused and not self._transport.is_closing():
            self._paused = False
            self._silence.set(self._patience)
            self._transport.resume_reading()

    async def exchange(self, head: bytes, body: bytes | bytearray, patience: float) -> None:
        """Send a request and wait for the reply's status and headers."""
        self._busy, self.complete, self.status, self.headers = True, False, 0, []
        self._client.busy.add(self)
        try:
            self.set_patience(patience)
            if not self._transport.is_closing():
                self._transport.writelines((head, body))
            while not self.status:
                self.resume()
                await self._wait()
        except BaseException:
            self.release()
            raise

    async def read(self) -> bytes:
        """The next bytes of the body; none at its end."""
        while not self._chunks and not self.complete:
            self.resume()
            await self._wait()
        return self._take()

    async def read_whole(self, limit: int) -> bytes:
        parts, size = [], 0
        while self._chunks or not self.complete:
            parts.append(await self.read())
            if (size := size + len(parts[-1])) > limit:
                raise UpstreamError(f"the engine's reply is longer than {limit} bytes")
        return b"".join(parts)

    async def pour(self, sink: Callable[[bytes], None]) -> None:
        """Hand over the rest of the body as it arrives. No task wakes for a chunk."""
        self._sink = sink
        if self._chunks:
            sink(self._take())
        while not self.complete:
            await self._wait()

    def release(self) -> None:
        """End the exchange. Closing an unfinished one is what makes vLLM abort its generation."""
        self._busy, self._sink = False, None
        self._chunks.clear()
        self._client.busy.discard(self)
        if self.complete and self._reusable and not self._error and not self._transport.get_write_buffer_size():
            self.resume()
            self._silence.set(_IDLE_SECONDS)
            self._client.keep(self)
        else:
            self.close()

    def close(self) -> None:
        self._transport.abort()


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class EngineClient:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.loop = asyncio.get_running_loop()
        self.key: str | None = None
        self.connect_timeout = 3.0
        self.busy: set[Connection] = set()
        self.reads = 0
        self._idle: list[Connection] = []
        self._retired = False
        self._prefix = address.prefix.encode()
        self._host = (f"{address.tls_name}:{address.port}" if address.tls_name else address.authority).encode()

    async def send(
        self, method: bytes, target: bytes, headers: bytes, body: bytes | bytearray, patience: float
    ) -> Connection:
        """Returns once the reply's headers are in. The caller must `release` the connection."""
        try:
            return await self.send_once(method, target, headers, body, patience, reuse=True)
        except StaleError:
            return await self.send_once(method, target, headers, body, patience, reuse=False)

    async def send_once(
        self, method: bytes, target: bytes, headers: bytes, body: bytes | bytearray, patience: float, *, reuse: bool
    ) -> Connection:
        """As `send`, for a request that must not run a second time unnoticed."""
        if self.key:
            headers += b"authorization: Bearer %b\r\n" % self.key.encode()
        form = b"%b %b%b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n"
        head = form % (method, self._prefix, target, self._host, len(body), headers)
        if reuse and (connection := self._reuse()):
            reads, sent = connection.reads, monotonic()
            try:
                await connection.exchange(head, body, patience)
                return connection
            except StalledError:
                raise
            except UpstreamError as error:
                if connection.reads == reads and monotonic() - sent < _STALE_SECONDS:
                    raise StaleError(*error.args) from None
                raise
        connection = await self._connect()
        await connection.exchange(head, body, patience)
        return connection

    async def fetch(self, path: str, timeout: float, json: bytes = b"") -> Reply:
        """A whole exchange of the gateway's own: a POST if there is a body, otherwise a GET."""
        method, headers = (b"POST", b"content-type: application/json\r\n") if json else (b"GET", b"")
        connection = await self.send(method, path.encode(), headers, json, timeout)
        try:
            return Reply(connection.status, connection.headers, await connection.read_whole(_FETCH_LIMIT))
        finally:
            connection.release()

    def _reuse(self) -> Connection | None:
        while self._idle:
            if not (connection := self._idle.pop()).closed:
                return connection
        return None

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(self.connect_timeout):
                hosts = await look_up(self.address.host)
                for host in hosts[:-1]:
                    with contextlib.suppress(OSError):
                        return await self._connect_to(host)
                return await self._connect_to(hosts[-1])
        except ConnectionRefusedError:
            raise GoneError("the connection was refused") from None
        except socket.gaierror:
            raise UnreachableError(f"the name {self.address.host} does not resolve") from None
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                log_seldom("descriptors", problem="The gateway has run out of file descriptors. Raise `ulimit -n`.")
                raise ExhaustedError("the gateway has run out of file descriptors") from None
            reason = str(error) or f"no answer in {self.connect_timeout:g} s"
            raise UnreachableError(f"cannot connect: {reason}") from None

    async def _connect_to(self, host: str) -> Connection:
        name = self.address.tls_name
        _, connection = await self.loop.create_connection(
            lambda: Connection(self), host, self.address.port, ssl=tls_context() if name else None, server_hostname=name
        )
        return connection

    def keep(self, connection: Connection) -> None:
        if self._retired:
            connection.close()
            return
        self._idle.append(connection)
        if len(self._idle) > _IDLE_CONNECTIONS:
            self._idle.pop(0).close()

    def abandon(self, reason: str) -> None:
        """Fail every exchange in progress, so that its caller can go elsewhere."""
        for connection in list(self.busy):
            connection.fail(StalledError(reason))

    def retire(self) -> None:
        """Keep no more connections. Exchanges in progress run to their end."""
        self._retired = True
        while self._idle:
            self._idle.pop().close()
