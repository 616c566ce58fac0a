"""One connection to an engine, with response parsing, backpressure and a read timeout."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol, cast

import httptools

from serving.gateway.api.errors import Headers
from serving.gateway.wire.deadline import Deadline
from serving.gateway.wire.errors import (
    ReadTimeoutError,
    UpstreamError,
)
from serving.gateway.wire.sse_passthrough import SsePassthrough, ends_between_events

_IDLE_SECONDS = 4  # vLLM closes an idle connection after 5
_SMALL_BYTES = 16384

Pieces = Sequence[bytes | bytearray | memoryview]
"""A request body as a list of slices, so that editing it needs no copy."""
ChunkHandler = Callable[[bytes], bool | None]
"""Receives a chunk of a body. It returns True if it buffers nothing, so that later chunks may bypass it."""


class ConnectionPool(Protocol):
    """What a connection needs from its `EngineClient`: read counters, the busy set and the idle pool."""

    loop: asyncio.AbstractEventLoop
    reads: int
    busy: set["UpstreamConnection"]
    pending_reads: list[tuple["UpstreamConnection", bytes]]

    def put_idle(self, connection: "UpstreamConnection") -> None: ...


def _flush_reads(pool: ConnectionPool) -> None:
    """Process all pending reads, then write. Python runs several times slower when system calls are interleaved."""
    reads, pool.pending_reads = pool.pending_reads, []
    pool.reads += len(reads)
    writes: list[tuple[asyncio.Transport, bytes]] = []
    now = monotonic()
    for connection, data in reads:
        connection.reads += 1
        connection.last_streamed_at = now
        if (passthrough := connection.active_passthrough) and passthrough.accept(data):
            writes.append((passthrough.client, data))
            continue
        _write_all(writes)  # Preserve order: a pending write may belong to this stream.
        try:
            connection.process_read(data)
        except Exception:  # a bug in one stream must not stall the others
            logging.exception("A stream failed")
            connection.fail(UpstreamError("the gateway could not forward it"))
    _write_all(writes)


def _write_all(writes: list[tuple[asyncio.Transport, bytes]]) -> None:
    for client, data in writes:
        if not client.is_closing():
            client.write(data)
    writes.clear()


class UpstreamConnection(asyncio.Protocol):
    """Carries one request at a time. Pull the response with `read`, or have it pushed with `stream_to`."""

    __slots__ = (
        "_busy",
        "_chunks",
        "_error",
        "_on_chunk",
        "_parser",
        "_passthrough",
        "_paused",
        "_pool",
        "_read_deadline",
        "_read_timeout",
        "_reusable",
        "_transport",
        "_waiter",
        "active_passthrough",
        "complete",
        "headers",
        "last_streamed_at",
        "reads",
        "status",
    )

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._read_deadline = Deadline(self._on_read_timeout)
        self._waiter: asyncio.Future[None] | None = None
        self._on_chunk: ChunkHandler | None = None
        self._passthrough: SsePassthrough | None = None
        self.active_passthrough: SsePassthrough | None = None
        self.last_streamed_at = -math.inf
        self._chunks: list[bytes] = []
        self._error: UpstreamError | None = None
        self._busy = self._paused = self._reusable = False
        self._read_timeout = 0.0
        self.reads = 0
        self.status = 0
        self.headers: Headers = []
        self.complete = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._read_deadline.close()
        self._parser = None
        framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        if self.status and not framed and exc is None and not self._error:
            self.complete = True
        self.fail(UpstreamError("the engine closed the connection"))

    def data_received(self, data: bytes) -> None:
        pool = self._pool
        if self._on_chunk:
            # One decode step produces an event on every stream, so all are read before any is written.
            if not pool.pending_reads:
                pool.loop.call_soon(_flush_reads, pool)
            pool.pending_reads.append((self, data))
            if len(data) > _SMALL_BYTES:
                _flush_reads(pool)  # apply backpressure before the next read
        elif self._busy:
            self.reads += 1
            pool.reads += 1
            self._parse(data)
            awaited = self._wake()
            if not self.complete:
                self._read_deadline.set(self._read_timeout)
                if not awaited:
                    self.pause()
        else:
            self._transport.abort()

    def _parse(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(UpstreamError("the engine's response is not HTTP"))

    def process_read(self, data: bytes) -> None:
        self.active_passthrough = None
        if self._on_chunk is None:  # The request has ended since this data was read.
            self._transport.abort()
            return
        self._parse(data)
        if chunks := self._chunks:
            last = chunks[-1]
            try:
                nothing_buffered = self._on_chunk(chunks.pop() if len(chunks) == 1 else self.take())
            except UpstreamError as error:
                self.fail(error)
            else:
                if nothing_buffered and not self.complete and not self._error and ends_between_events(data, last):
                    self.active_passthrough = self._passthrough
        if self.complete:
            self._wake()

    def on_message_begin(self) -> None:
        if self.complete:
            raise UpstreamError("the engine sent a second response")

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
        self.complete = self.status != 0

    @property
    def closed(self) -> bool:
        return self._error is not None

    def fail(self, error: UpstreamError) -> None:
        self._error = self._error or error
        self._transport.abort()
        self._wake()

    def _on_read_timeout(self) -> None:
        if (left := self.last_streamed_at + self._read_timeout - monotonic()) > 0:
            self._read_deadline.set(left)
        else:
            self.fail(ReadTimeoutError(f"the engine sent nothing for {self._read_timeout:g} s"))

    def _wake(self) -> bool:
        if self._waiter is None or self._waiter.done():
            return False
        self._waiter.set_result(None)
        return True

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise type(self._error)(*self._error.args)
        self._waiter = self._pool.loop.create_future()
        return self._waiter

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def set_read_timeout(self, seconds: float) -> None:
        """Set how long the engine may send nothing, starting now."""
        self._read_timeout = seconds
        if not self._paused and not self._error:
            self._read_deadline.set(seconds)

    def pause(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._read_deadline.clear()
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._paused and not self._transport.is_closing():
            self._paused = False
            self._read_deadline.set(self._read_timeout)
            self._transport.resume_reading()

    async def exchange(self, head: bytes, body: Pieces, timeout: float) -> None:
        """Send a request and wait for the response's status and headers."""
        self._busy, self.complete, self.status, self.headers = True, False, 0, []
        self._pool.busy.add(self)
        try:
            self.set_read_timeout(timeout)
            # A write wakes the engine, which may preempt this process, so all ready requests are prepared first.
            self._pool.loop.call_soon(self._write, head, body)
            await self._wait()
            while not self.status:
                self.resume()
                await self._wait()
        except BaseException:
            self.release()
            raise

    def _write(self, head: bytes, body: Pieces) -> None:
        if self._transport.is_closing():
            return
        if sum(map(len, body)) <= _SMALL_BYTES:  # A copy costs less than a vectored write.
            self._transport.write(b"".join((head, *body)))
        else:
            self._transport.writelines((head, *body))

    async def read(self) -> bytes:
        """Returns the next bytes of the body, or b"" at its end."""
        while not self._chunks and not self.complete:
            self.resume()
            await self._wait()
        return self.take()

    async def read_all(self, limit: int) -> bytes:
        parts, size = [], 0
        while self._chunks or not self.complete:
            parts.append(await self.read())
            if (size := size + len(parts[-1])) > limit:
                raise UpstreamError(f"the engine's response is longer than {limit} bytes")
        return b"".join(parts)

    async def stream_to(self, on_chunk: ChunkHandler, passthrough: SsePassthrough | None = None) -> None:
        """Pass the rest of the body to `on_chunk` as it arrives, without waking a task for each chunk."""
        self._on_chunk, self._passthrough = on_chunk, passthrough
        if self._chunks:
            on_chunk(self.take())
        while not self.complete:
            await self._wait()

    def release(self) -> None:
        """Return the connection to the pool, or close it if unfinished, which makes vLLM abort the generation."""
        self._busy = False
        if self._on_chunk:
            self._on_chunk = self._passthrough = self.active_passthrough = None
            self.last_streamed_at = -math.inf
        self._chunks.clear()
        self._pool.busy.discard(self)
        if self.complete and self._reusable and not self._error and not self._transport.get_write_buffer_size():
            if self._paused:
                self.resume()
            self._read_deadline.set(_IDLE_SECONDS)
            self._pool.put_idle(self)
        else:
            self.close()

    def close(self) -> None:
        self._transport.abort()
