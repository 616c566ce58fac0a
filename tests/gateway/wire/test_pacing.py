"""The pause after a read of tiny chunks or frames."""

import asyncio
import contextlib
from unittest.mock import Mock, call

import pytest
import uvicorn
from uvicorn.server import ServerState

from serving.gateway.wire.client_connection import GatewayHttpProtocol
from serving.gateway.wire.pacing import MAX_UNPACED_CHUNKS, MAX_UNPACED_FRAMES, PacedFlow
from serving.gateway.wire.websocket_protocol import GatewayWebSocketProtocol
from tests.gateway.harness import CHAT, until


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
EMPTY_PING = b"\x89\x80" + MASK
ONE_BYTE_CHUNK = b"1\r\nx\r\n"


@contextlib.asynccontextmanager
async def connected(protocol_class, head, **options):
    """A protocol on a mock transport, whose application accepts a session and then only waits."""

    async def application(scope, receive, send):
        if scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
        await asyncio.Event().wait()

    state, config = ServerState(), uvicorn.Config(application, log_config=None, ws_ping_interval=None)
    transport = Mock(**{"is_closing.return_value": False, "get_extra_info.return_value": None})
    protocol = protocol_class(config=config, server_state=state, app_state={}, **options)
    protocol.connection_made(transport)
    protocol.data_received(head)
    await asyncio.sleep(0)
    transport.reset_mock()
    yield protocol, transport
    protocol.connection_lost(None)


async def test_only_a_read_of_many_chunks_pauses_an_upload():
    timeouts = Mock(return_value=Mock(upload_stall=600))
    options = {"timeouts": timeouts, "unauthenticated": Mock(), "is_authenticated": Mock()}
    async with connected(GatewayHttpProtocol, UPLOAD, **options) as (protocol, transport):
        for _ in range(3):
            protocol.data_received(ONE_BYTE_CHUNK * MAX_UNPACED_CHUNKS)
        transport.pause_reading.assert_not_called()
        protocol.data_received(ONE_BYTE_CHUNK * (MAX_UNPACED_CHUNKS + 1))
        transport.pause_reading.assert_called_once()
        await until(lambda: transport.resume_reading.called)


async def test_a_read_of_many_frames_is_parsed_in_parts_before_the_next_read():
    async with connected(GatewayWebSocketProtocol, HANDSHAKE) as (protocol, transport):
        protocol.data_received(EMPTY_PING * MAX_UNPACED_FRAMES)
        transport.pause_reading.assert_not_called()
        transport.reset_mock()
        protocol.data_received(EMPTY_PING * 3000)
        transport.pause_reading.assert_called_once()
        assert 0 < pongs_sent(transport) < 1000
        await until(lambda: transport.resume_reading.called)
        assert pongs_sent(transport) == 3000
        assert transport.method_calls[-1] == call.resume_reading()


def pongs_sent(transport):
    return sum(each.args[0].count(b"\x8a\x00") for each in transport.write.call_args_list)


async def test_a_burst_of_tiny_messages_arrives_whole_and_in_order(gateway):
    texts = [b"%05d" % number for number in range(5000)]
    async with gateway.raw(HANDSHAKE) as (reader, writer):
        assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
        for burst in (texts, texts[:1]):
            writer.write(b"".join(b"\x81\x85" + MASK + text for text in burst))
            echoed = b"".join(b"\x81\x05" + text for text in burst)
            assert await asyncio.wait_for(reader.readexactly(len(echoed)), 30) == echoed
