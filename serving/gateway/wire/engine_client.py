"""A keep-alive HTTP/1.1 client for one engine.

It is built on httptools because a general-purpose client costs more CPU per request than the rest of the gateway.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from time import monotonic

from serving.gateway.api.response import EngineResponse
from serving.gateway.logs import log_rate_limited
from serving.gateway.wire.addresses import Address, look_up
from serving.gateway.wire.errors import (
    ConnectRefusedError,
    OutOfDescriptorsError,
    ReadTimeoutError,
    StaleConnectionError,
    UnreachableError,
    UpstreamError,
)
from serving.gateway.wire.unauthenticated import OUT_OF_DESCRIPTORS
from serving.gateway.wire.upstream_connection import Pieces, UpstreamConnection

_MAX_IDLE_CONNECTIONS = 256
_STALE_SECONDS = 1
_MAX_FETCH_BYTES = 64 * 2**20


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class EngineClient:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.loop = asyncio.get_running_loop()
        self.key: str | None = None
        self.connect_timeout = 3.0
        self.busy: set[UpstreamConnection] = set()
        self.pending_reads: list[tuple[UpstreamConnection, bytes]] = []
        self.reads = 0
        self._idle: list[UpstreamConnection] = []
        self._pooling_stopped = False
        host = f"{address.tls_name}:{address.port}" if address.tls_name else address.authority
        self._before_target = f" {address.prefix}".encode()
        self._after_target = f" HTTP/1.1\r\nhost: {host}\r\ncontent-length: ".encode()

    async def send(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, timeout: float
    ) -> UpstreamConnection:
        """Send a request, again if the connection was stale, and await the headers. The caller must `release` it."""
        try:
            return await self.send_once(method, target, headers, body, timeout, reuse=True)
        except StaleConnectionError:
            return await self.send_once(method, target, headers, body, timeout, reuse=False)

    async def send_once(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, timeout: float, *, reuse: bool
    ) -> UpstreamConnection:
        """Like `send`, but raises on a stale connection, for a request that must not silently run twice."""
        if self.key:
            headers += b"authorization: Bearer %b\r\n" % self.key.encode()
        length = b"%d\r\n" % sum(map(len, body))
        head = b"".join((method, self._before_target, target, self._after_target, length, headers, b"\r\n"))
        if reuse and (connection := self._reuse()):
            reads, sent = connection.reads, monotonic()
            try:
                await connection.exchange(head, body, timeout)
                return connection
            except ReadTimeoutError:
                raise
            except UpstreamError as error:
                if connection.reads == reads and monotonic() - sent < _STALE_SECONDS:
                    raise StaleConnectionError(*error.args) from None
                raise
        connection = await self._connect()
        await connection.exchange(head, body, timeout)
        return connection

    async def fetch(self, path: str, timeout: float, json: bytes = b"") -> EngineResponse:
        """Send one of the gateway's own requests and read the whole response. It is a POST if `json` is given."""
        method, headers = (b"POST", b"content-type: application/json\r\n") if json else (b"GET", b"")
        connection = await self.send(method, path.encode(), headers, [json], timeout)
        try:
            return EngineResponse(connection.status, connection.headers, await connection.read_all(_MAX_FETCH_BYTES))
        finally:
            connection.release()

    def _reuse(self) -> UpstreamConnection | None:
        while self._idle:
            if not (connection := self._idle.pop()).closed:
                return connection
        return None

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(self.connect_timeout):
                hosts = await look_up(self.address.host)
                for host in hosts[:-1]:
                    with contextlib.suppress(OSError):
                        return await self._connect_to(host)
                return await self._connect_to(hosts[-1])
        except ConnectionRefusedError:
            raise ConnectRefusedError("the connection was refused") from None
        except socket.gaierror:
            raise UnreachableError(f"the name {self.address.host} does not resolve") from None
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                log_rate_limited(
                    "descriptors", problem="The gateway has run out of file descriptors. Raise `ulimit -n`."
                )
                raise OutOfDescriptorsError("the gateway has run out of file descriptors") from None
            reason = str(error) or f"timed out after {self.connect_timeout:g} s"
            raise UnreachableError(f"cannot connect: {reason}") from None

    async def _connect_to(self, host: str) -> UpstreamConnection:
        name = self.address.tls_name
        _, connection = await self.loop.create_connection(
            lambda: UpstreamConnection(self),
            host,
            self.address.port,
            ssl=tls_context() if name else None,
            server_hostname=name,
        )
        return connection

    def put_idle(self, connection: UpstreamConnection) -> None:
        if self._pooling_stopped:
            connection.close()
            return
        self._idle.append(connection)
        if len(self._idle) > _MAX_IDLE_CONNECTIONS:
            self._idle.pop(0).close()

    def abort_all(self, reason: str) -> None:
        """Fail every request in flight, so that it can be retried on another replica."""
        for connection in list(self.busy):
            connection.fail(ReadTimeoutError(reason))

    def stop_pooling(self) -> None:
        """Close idle connections, and each busy one once its request completes."""
        self._pooling_stopped = True
        while self._idle:
            self._idle.pop().close()
