"""A keep-alive HTTP/1.1 client towards one engine.

It is written on httptools because a general client costs more per request than all the rest of the gateway.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from time import monotonic

from serving.gateway.api.reply import Reply
from serving.gateway.logs import log_seldom
from serving.gateway.wire.addresses import Address, look_up
from serving.gateway.wire.connection import Connection, Pieces
from serving.gateway.wire.failures import (
    ExhaustedError,
    GoneError,
    StaleError,
    StalledError,
    UnreachableError,
    UpstreamError,
)
from serving.gateway.wire.strangers import OUT_OF_DESCRIPTORS

_IDLE_CONNECTIONS = 256
_STALE_SECONDS = 1
_FETCH_LIMIT = 64 * 2**20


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
        self.unpoured: list[tuple[Connection, bytes]] = []
        self.reads = 0
        self._idle: list[Connection] = []
        self._retired = False
        host = f"{address.tls_name}:{address.port}" if address.tls_name else address.authority
        self._before_target = f" {address.prefix}".encode()
        self._after_target = f" HTTP/1.1\r\nhost: {host}\r\ncontent-length: ".encode()

    async def send(self, method: bytes, target: bytes, headers: bytes, body: Pieces, patience: float) -> Connection:
        """Returns once the reply's headers are in. The caller must `release` the connection."""
        try:
            return await self.send_once(method, target, headers, body, patience, reuse=True)
        except StaleError:
            return await self.send_once(method, target, headers, body, patience, reuse=False)

    async def send_once(
        self, method: bytes, target: bytes, headers: bytes, body: Pieces, patience: float, *, reuse: bool
    ) -> Connection:
        """As `send`, for a request that must not run a second time unnoticed."""
        if self.key:
            headers += b"authorization: Bearer %b\r\n" % self.key.encode()
        length = b"%d\r\n" % sum(map(len, body))
        head = b"".join((method, self._before_target, target, self._after_target, length, headers, b"\r\n"))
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
        connection = await self.send(method, path.encode(), headers, [json], timeout)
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
