"""The pause after a read of tiny chunks or frames."""

import asyncio
import contextlib
import time
from unittest.mock import Mock

import psutil
import pytest

from serving.gateway.wire.pacing import PacedFlow
from tests.gateway.harness import CHAT, chat, until


@pytest.mark.parametrize("wanted", [True, False])
async def test_reading_resumes_after_the_pause_and_only_if_it_is_wanted(wanted):
    transport = Mock(**{"is_closing.return_value": False})
    flow = PacedFlow(transport)
    flow.pause_reading()
    flow.pause_after(0.01)
    if wanted:
        flow.resume_reading()
    transport.resume_reading.assert_not_called()
    await asyncio.sleep(0.05)
    assert transport.resume_reading.called is wanted
    flow.resume_reading()
    transport.resume_reading.assert_called_once()


UPLOAD = b"POST %b HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
HANDSHAKE = (
    b"GET /v1/realtime?model=m HTTP/1.1\r\nhost: localhost\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
MASK = bytes(4)
EMPTY_PONG = b"\x8a\x80" + MASK


@contextlib.asynccontextmanager
async def connected(gateway, head):
    async with gateway.raw(head) as (reader, writer):
        if head == HANDSHAKE:
            assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
        yield reader, writer


@pytest.mark.parametrize(("head", "piece"), [(UPLOAD, b"1\r\nx\r\n"), (HANDSHAKE, EMPTY_PONG)], ids=["http", "ws"])
async def test_a_client_of_tiny_pieces_leaves_the_event_loop_time_for_others(gateway, head, piece):
    process = psutil.Process(gateway.process.pid)

    def clocks():
        return sum(process.cpu_times()[:2]), time.monotonic()

    async with connected(gateway, head) as (_, writer):
        cpu, wall = clocks()
        writer.write(piece * 2**23)
        await until(lambda: clocks()[0] > cpu + 0.5)
        # A busy host only lowers this share.
        assert (clocks()[0] - cpu) / (clocks()[1] - wall) < 0.8
        assert (await gateway.post(chat())).status == 200


async def test_a_burst_of_tiny_messages_arrives_whole_and_in_order(gateway):
    texts = [b"%05d" % number for number in range(5000)]
    async with connected(gateway, HANDSHAKE) as (reader, writer):
        for burst in (texts, texts[:1]):
            writer.write(b"".join(b"\x81\x85" + MASK + text for text in burst))
            echoed = b"".join(b"\x81\x05" + text for text in burst)
            assert await asyncio.wait_for(reader.readexactly(len(echoed)), 30) == echoed
