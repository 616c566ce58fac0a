"""Limits on what authenticated and unauthenticated connections can make the gateway hold."""

import asyncio
import contextlib
import json

import psutil

from tests.gateway.fake_engine import hangs, waits_for
from tests.gateway.harness import CHAT, chat, model, raw_request, until

CHUNKED = b"POST %b HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
KEYED = {"keys": {"a": "sk-a"}, "key": "sk-a"}
LONG_TIMEOUTS = {"upload-stall": 600}


async def read_response(reader):
    head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)
    return int(head[9:12]), await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))


async def is_closed(reader):
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 30)
    return True


async def test_the_header_limit_holds_for_all_that_is_not_body(serve, engine):
    gateway = await serve(model(engine), timeouts=LONG_TIMEOUTS, **KEYED)
    cases = {
        "trailers": CHUNKED + b"0\r\n" + b"ab: cd\r\n" * 300,
        "one trailer": CHUNKED + b"0\r\nab: " + b"x" * 400_000,
        "a chunk extension": CHUNKED + b"1;" + b"x" * 400_000,
        "many chunk extensions": CHUNKED + b"1;%b\r\nx\r\n" % (b"x" * 9000) * 50,
        "blank lines": b"\r\n" * 40_000,
        "a URL": b"GET /" + b"x" * 70_000,
        "whole headers": b"GET /health HTTP/1.1\r\nx: %b\r\n\r\n" % (b"x" * 70_000),
        "many headers": b"GET /health HTTP/1.1\r\n%b\r\n" % (b"a:\r\n" * 300),
        "pipelined requests": HEALTH * 100,
    }
    for name, data in cases.items():
        async with gateway.raw(data) as (reader, _):
            assert await is_closed(reader), name


async def test_a_body_in_tiny_chunks_with_a_trailer_is_served(gateway, engine):
    body = json.dumps(chat("x" * 30_000)).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    async with gateway.raw(CHUNKED + chunks + b"0\r\nbaggage: late\r\n\r\n") as (reader, _):
        assert (await read_response(reader))[0] == 200
    assert [(got.body, "baggage" in got.headers) for got in engine.received] == [(body, False)]


async def test_an_upgrade_header_on_a_post_is_ignored(gateway, engine):
    body = json.dumps(chat()).encode()
    framings = [raw_request(body), CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)]
    async with gateway.raw(b"") as (reader, writer):
        for protocol in (b"h2c", b"TLS/1.2", b"websocket"):
            offer = (
                b"host: x\r\nconnection: Upgrade, HTTP2-Settings\r\nupgrade: %b\r\nhttp2-settings: AA\r\n" % protocol
            )
            for request in (framing.replace(b"host: x\r\n", offer) for framing in framings):
                for cut in (0, request.index(b"\r\n\r\n") + 4):
                    writer.write(request[:cut])
                    await asyncio.sleep(0.01)
                    writer.write(request[cut:] + HEALTH)
                    assert [(await read_response(reader))[0] for _ in range(2)] == [200, 200]
    assert [got.body for got in engine.received] == [body] * 12


async def test_unauthenticated_connections_are_evicted_for_new_ones(serve, engine, cleanup):
    gateway = await serve(model(engine), environment={"DESCRIPTOR_LIMIT": "128"}, timeouts=LONG_TIMEOUTS, **KEYED)
    keyed = raw_request(chat()).replace(b"host: x", b"x-api-key: sk-a")
    reader, writer = await cleanup.enter_async_context(gateway.raw(keyed))
    assert (await read_response(reader))[0] == 200
    openings = [b"", b"GET /hea", HEALTH, raw_request(b"{", length=100)] * 50
    unauthenticated = [await cleanup.enter_async_context(gateway.raw(opening)) for opening in openings]
    status, body = await read_response(unauthenticated[0][0])
    assert (status, json.loads(body)["error"]["code"]) == (503, "too_many_connections")
    for request in (HEALTH, keyed):
        async with gateway.raw(request) as (newcomer, _):
            assert (await read_response(newcomer))[0] == 200
    writer.write(keyed)
    assert (await read_response(reader))[0] == 200
    assert await gateway.metric("dropped_connections_total") >= 200 - 32
    await until(lambda: gateway.logged("keyless_connections"))


async def test_few_unauthenticated_connections_may_hold_buffers(serve, engine, cleanup):
    gateway = await serve(model(engine), timeouts=LONG_TIMEOUTS, **KEYED)
    for _ in range(100):
        await cleanup.enter_async_context(gateway.raw(b"GET /health HTTP/1.1\r\nx: " + b"x" * 60_000))
    await gateway.wait_for_metric(100 - 64, "dropped_connections_total")


async def test_a_silent_connection_is_dropped(serve, engine):
    gateway = await serve(model(engine), timeouts={"upload-stall": 1})
    async with gateway.raw(b"") as (reader, _):
        assert await is_closed(reader)


async def test_descriptor_exhaustion_is_reported_and_keeps_replicas_and_keys(serve, engine, cleanup):
    gateway = await serve(model(engine), environment={"DESCRIPTOR_LIMIT": "64"}, **KEYED)
    process, engine.handler = psutil.Process(gateway.process.pid), hangs
    keyed_health = HEALTH.replace(b"\r\n", b"\r\nx-api-key: sk-a\r\n", 1)
    async with contextlib.AsyncExitStack() as held:
        clients = []
        while process.num_fds() < 60:
            clients.append(await held.enter_async_context(gateway.raw(keyed_health)))
            await read_response(clients[-1][0])
        for number, (_, writer) in enumerate(clients):
            writer.write(raw_request(chat(f"{number}")).replace(b"host: x", b"x-api-key: sk-a"))
        # Whichever requests get the last descriptors hang.
        responses = [asyncio.create_task(read_response(reader)) for reader, _ in clients]
        status, body = await next(asyncio.as_completed(responses))
        for response in responses:
            response.cancel()
        assert (status, b"run out of file descriptors" in body) == (503, True)
        await asyncio.sleep(0.5)
    await until(lambda: gateway.logged("descriptors"))
    assert [line["state"] for line in gateway.logged("replica")] == ["serving"]
    assert gateway.logged("config_refused") == []


async def test_pipelined_requests_are_answered_in_order_and_leave_the_connection_usable(gateway, engine):
    requests = [raw_request(chat()), HEALTH, raw_request(chat(model="other")), b"GET /%68ealth?a HTTP/1.1\r\n\r\n"]
    async with gateway.raw(b"") as (reader, writer):
        for _ in range(2):
            writer.write(b"".join(requests * 2))
            responses = [await read_response(reader) for _ in range(8)]
            assert [status for status, _ in responses] == [200, 200, 404, 200] * 2
            assert [b"Hello" in body for _, body in responses] == [True, False, False, False] * 2


async def test_a_connection_without_keep_alive_closes_after_its_response(gateway, engine):
    for ending in (b"HTTP/1.1\r\nconnection: close", b"HTTP/1.0", b"HTTP/1.0\r\nconnection: keep-alive"):
        async with gateway.raw(raw_request(chat()).replace(b"HTTP/1.1", ending)) as (reader, _):
            head, _, body = (await asyncio.wait_for(reader.read(), 30)).partition(b"\r\n\r\n")
        assert b"connection: close" in head.split(b"\r\n")
        assert json.loads(body)["choices"][0]["message"]["content"] == "Hello"


async def test_expect_100_continue_is_honored(gateway):
    head, blank, body = raw_request(chat()).partition(b"\r\n\r\n")
    async with gateway.raw(head + b"\r\nExpect: 100-Continue " + blank) as (reader, writer):
        assert await asyncio.wait_for(reader.readuntil(blank), 30) == b"HTTP/1.1 100 Continue" + blank
        writer.write(body)
        assert (await read_response(reader))[0] == 200


async def test_the_header_timeout_applies_to_later_requests(serve, engine):
    gateway = await serve(model(engine), timeouts={"upload-stall": 1})
    async with gateway.raw(HEALTH) as (reader, writer):
        await read_response(reader)
        writer.write(b"GET /hea")
        assert await is_closed(reader)


async def test_draining_waits_for_a_connections_second_request_and_not_for_an_idle_connection(serve, engine):
    gateway, release = await serve(model(engine), timeouts={"drain": 600}), asyncio.Event()
    async with gateway.raw(raw_request(chat())) as (reader, writer), gateway.raw(HEALTH) as (idle, _):
        assert [(await read_response(each))[0] for each in (reader, idle)] == [200, 200]
        engine.handler = waits_for(release)
        writer.write(raw_request(chat()))
        await until(lambda: engine.active)
        gateway.process.terminate()
        assert (await until(lambda: gateway.logged("draining")))[0]["requests"] == 1
        release.set()
        assert b"at last" in (await read_response(reader))[1]
        await until(lambda: gateway.process.exitcode == 0)
