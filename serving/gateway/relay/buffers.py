"""Reads request bodies, and divides buffer memory and parsing time fairly among API keys."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from time import monotonic

from starlette.types import Receive

from serving.gateway.accounts.callers import Caller
from serving.gateway.api.errors import ApiError, client_left
from serving.gateway.api.json_body import MIB
from serving.gateway.config.schema import GatewayConfig, Limits
from serving.gateway.wire.client_connection import ClientConnection
from serving.gateway.wire.cycle import cycle_of

_RESERVED_SHARE = 1 / 8
_OVERFLOW_SHARE = 1 / 16
_MIN_OVERFLOW_BYTES = MIB / 4
_MIN_PACED_SECONDS = 0.0005
_RECENT_SECONDS = 1
_MAX_SMALL_BYTES = 256 * 1024

_QueueKey = tuple[str, bool]


class BufferBudget:
    """Limits the bytes of request bodies that each key holds in memory.

    A key must leave as much free as it holds, up to an eighth of `buffered-mib`, so the more it holds, the sooner it is
    rejected. A key with a single body may use that reserved eighth. To keep serving the others when it does, keys that
    hold little may exceed the total by a sixteenth.
    """

    def __init__(self) -> None:
        self.used = 0
        self._held: dict[str, int] = {}
        self.pacer = ParsePacer()

    def check(self, caller: Caller, size: int, limits: Limits, *, received: int = 0) -> None:
        """Raise a 503 unless `size` more bytes fit. `received` bytes of the same body have been charged already."""
        total, held = limits.buffered_mib * MIB, self._held.get(caller.name, 0)
        overflow = max(total * _OVERFLOW_SHARE, _MIN_OVERFLOW_BYTES)
        if held == received:
            keep_free = overflow / 2
        elif caller.cache_scope:
            keep_free = overflow + total * _RESERVED_SHARE
        else:  # The gateway has no keys.
            keep_free = overflow
        if total + overflow - self.used - size < min(held + size, keep_free):
            whose = " of this key" if caller.cache_scope and held > received else ""
            raise ApiError(503, "overloaded", f"The gateway is holding too many request bodies{whose}.", retry_after=1)

    def charge(self, caller: Caller, size: int, limits: Limits, *, received: int = 0) -> None:
        self.check(caller, size, limits, received=received)
        self.used += size
        self._held[caller.name] = self._held.get(caller.name, 0) + size

    def release(self, caller: Caller, size: int) -> None:
        self.used -= size
        if left := self._held.pop(caller.name, 0) - size:
            self._held[caller.name] = left


class ParsePacer:
    """After a slow parse, a key's next body waits, so that slow parses take at most half of the event loop's time."""

    def __init__(self) -> None:
        self._resume_at: dict[_QueueKey, float] = {}
        self.paused_until = 0.0
        """The time after which no key has to wait."""
        self._locks: defaultdict[_QueueKey, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def wait(self, caller: Caller, size: int) -> None:
        if (queue := _queue_key(caller, size)) in self._resume_at and self._resume_at[queue] > monotonic():
            async with self._locks[queue]:
                while (pause := self._resume_at.get(queue, 0) - monotonic()) > 0:
                    await asyncio.sleep(max(pause, 0.001))

    def record(self, caller: Caller, size: int, seconds: float) -> None:
        if seconds < _MIN_PACED_SECONDS:
            return
        now, queue = monotonic(), _queue_key(caller, size)
        others = {other: at for other, at in self._resume_at.items() if other != queue and at > now - _RECENT_SECONDS}
        # The pause covers one parse and one pause for each other key, so several keys get no more time than one.
        self._resume_at = others | {queue: now + seconds * (1 + 2 * len(others))}
        self.paused_until = max(self._resume_at.values())


def _queue_key(caller: Caller, size: int) -> _QueueKey:
    """Small and large bodies queue separately, which matters when all clients share a key."""
    return caller.name, size > _MAX_SMALL_BYTES


class BufferedBody:
    """A request body, kept for as long as the request can be retried. Only received bytes are charged."""

    __slots__ = ("_buffers", "_caller", "_charged", "_parse_began", "_unparsed")

    def __init__(self, buffers: BufferBudget, caller: Caller) -> None:
        self._buffers = buffers
        self._caller = caller
        self._charged = 0
        self._parse_began = 0.0
        self._unparsed: bytearray | None = None

    async def read(
        self, headers: Mapping[bytes, bytes], connection: ClientConnection, receive: Receive, config: GatewayConfig
    ) -> bytearray:
        """Returns the body once the pacer lets this key parse one. Call `parsed` before the next `await`."""
        if (encoding := headers.get(b"content-encoding")) is not None and encoding.lower() != b"identity":
            raise ApiError(415, "compressed_body", "Send the body uncompressed.")
        if (cycle := cycle_of(receive)) and (body := cycle.take_complete_body()) is not None:
            self._charge(len(body), config.limits)
        else:
            body = await self._receive(int(headers.get(b"content-length", 0)), connection, receive, config)
        if self._buffers.pacer.paused_until > monotonic():
            await self._buffers.pacer.wait(self._caller, len(body))
        self._unparsed, self._parse_began = body, monotonic()
        return body

    async def _receive(
        self, declared: int, connection: ClientConnection, receive: Receive, config: GatewayConfig
    ) -> bytearray:
        limits, timeouts = config.limits, config.timeouts
        _check_size(declared, limits)
        self._buffers.check(self._caller, declared, limits)
        body, more, deadline = bytearray(), True, monotonic() + timeouts.upload
        while more:
            connection.read_deadline.set(min(timeouts.upload_stall, deadline - monotonic()))
            message = await receive()
            if message["type"] != "http.request":
                raise client_left()
            self._charge(len(message["body"]), limits)
            # One buffer that grows, since a list of parts and their join would hold the body twice.
            body += message["body"]
            more = message["more_body"]
        connection.read_deadline.clear()
        return body

    def _charge(self, size: int, limits: Limits) -> None:
        _check_size(self._charged + size, limits)
        self._buffers.charge(self._caller, size, limits, received=self._charged)
        self._charged += size

    def parsed(self) -> None:
        """Charge the key for the time since `read` returned, and adjust the size if parsing rewrote the body."""
        if self._unparsed is not None:
            self._buffers.pacer.record(self._caller, self._charged, monotonic() - self._parse_began)
            if shrunk := self._charged - len(self._unparsed):
                self._buffers.release(self._caller, shrunk)
                self._charged -= shrunk
            self._unparsed = None

    def discard(self) -> None:
        self._unparsed = None
        if self._charged:
            self._buffers.release(self._caller, self._charged)
            self._charged = 0


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_mib * MIB:
        raise ApiError(413, "body_too_large", f"The body is larger than the limit of {limits.body_mib:g} MiB.")
