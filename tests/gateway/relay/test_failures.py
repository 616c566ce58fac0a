"""Engines that crash, hang or are overloaded, and clients that disconnect or read slowly."""

import asyncio
import os
import signal

import pytest

from tests.gateway.fake_engine import DONE, begin_stream, disconnects, event, hangs, responds, says, streams, waits_for
from tests.gateway.harness import chat, model, raw_request, until

ENGINE_DEAD = b'data: {"error": {"message": "EngineCore died", "type": "InternalServerError", "code": 500}}\n\n'


def drops_after(data):
    async def handler(request):
        request.transport.write(data)
        request.transport.close()
        return await hangs(request)

    return handler


BEFORE_THE_FIRST_BYTE = {
    "reset": disconnects,
    "500": responds(500, b"{}"),
    "503": responds(503, b"{}"),
    "headers only": streams(then="die"),
    "half an event": streams(b"data: {", then="die"),
    "empty stream": streams(),
    "error event": streams(ENGINE_DEAD, DONE),
    "comments only": streams(b": keep-alive\n\n", b"retry: 5\n\n", then="die"),
    "comment, then error event": streams(b": keep-alive\n\n", ENGINE_DEAD, DONE),
    "Anthropic's error event": streams(b'event: error\ndata: {"type":"error","error":{"type":"api_error"}}\n\n'),
    "short chunked response": streams(b'{"choices"', b": [", then="die", content_type="application/json"),
    "unframed response": drops_after(b'HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n{"choices"'),
    "stall": streams(then="hang"),
}


async def test_a_failure_before_the_first_byte_goes_to_another_replica(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine), timeouts={"stream-stall": 1})
    text = await prompt_routed_to(gateway, engine)
    second_engine.handler = streams(event("a") + DONE)
    for name, engine.handler in BEFORE_THE_FIRST_BYTE.items():
        response = await gateway.post(chat(text, stream=True))
        assert (response.status, response.body) == (200, event("a") + DONE), name
    assert await gateway.metric("retries_total") == len(BEFORE_THE_FIRST_BYTE)
    assert await gateway.replicas("state") == ["serving", "serving"]


async def prompt_routed_to(gateway, engine):
    number = 0
    while not engine.received:
        await gateway.post(chat(text := f"Question {(number := number + 1)}"))
    return text


async def test_a_failing_request_is_tried_on_at_most_three_replicas(serve, new_engine):
    engines = [await new_engine() for _ in range(5)]
    for engine in engines:
        engine.handler = responds(500, b'{"error": "as the engine put it"}')
    response = await (await serve(model(*engines))).post(chat())
    assert (response.status, response.body) == (500, b'{"error": "as the engine put it"}')
    assert sorted(len(engine.received) for engine in engines) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("then", "code"), [("die", "engine_failed"), ("end", "engine_failed"), ("hang", "engine_timeout")]
)
async def test_a_stream_that_breaks_ends_with_an_error_and_is_not_replayed(serve, engine, second_engine, then, code):
    gateway = await serve(model(engine, second_engine), timeouts={"stream-stall": 1})
    sent = event("a") + event("data: [DONE]") + event("c")
    engine.handler = second_engine.handler = streams(sent, event("cut")[:20], then=then)
    response = await gateway.post(chat(stream=True))
    assert response.body.startswith(sent + b'data: {"error"')
    assert response.last_event["error"]["code"] == code
    assert len(engine.received + second_engine.received) == 1


async def test_a_break_after_the_last_event_is_no_error(gateway, engine):
    engine.handler = streams(event("a"), DONE, then="die")
    assert (await gateway.post(chat(stream=True))).body == event("a") + DONE
    pieces = (b": wait\n\n", event("a"), DONE, b": ping\n\n")
    engine.handler = streams(*pieces)
    assert (await gateway.post(chat(stream=True))).body == b"".join(pieces)


async def test_a_dropped_request_runs_once_on_each_replica_and_is_counted_so(serve, engine, second_engine):
    gateway = await serve(models={"m": model(engine, second_engine, routing="round-robin"), "lone": model(engine)})
    cases = [
        ("m", disconnects, [1, 1]),
        ("m", drops_after(b"HTTP/1.1 2"), [1, 1]),
        ("lone", drops_after(b"HTTP"), [1, 0]),
    ]
    for name, drop, runs in cases:
        engine.handler = second_engine.handler = says("Hello")
        for _ in range(2):  # leaves connections to be reused
            await gateway.post(chat(model=name))
        engine.handler = second_engine.handler = drop
        engine.received, second_engine.received = [], []
        response = await gateway.post(chat(model=name))
        assert (response.status, response.headers["retry-after"]) == (502, "5")
        assert [len(engine.received), len(second_engine.received)] == runs
    await until(lambda: len(gateway.logged("request")) == 9)
    assert [line["attempts"] for line in gateway.logged("request") if line["status"] == 502] == [2, 2, 1]


async def test_a_stale_pooled_connection_is_retried(gateway, engine):
    used = set()

    async def close_when_reused(request):
        reused = request.transport in used
        used.add(request.transport)
        return await (disconnects if reused else says("Hello"))(request)

    engine.handler = close_when_reused
    assert [(await gateway.post(chat())).status for _ in range(5)] == [200] * 5
    assert len(engine.received) == 5 + await gateway.metric("retries_total") > 5


async def test_client_errors_are_forwarded_unchanged_and_do_not_count_against_a_replica(gateway, engine):
    rejection = b'{"error":{"message":"maximum context length is 2048 tokens","code":400}}'
    engine.handler = responds(400, rejection)
    for _ in range(20):
        response = await gateway.post(chat())
        assert (response.status, response.body) == (400, rejection)
    engine.handler = says("Hello")
    assert (await gateway.post(chat())).status == 200
    assert len(engine.received) == 21
    assert [line["state"] for line in await until(lambda: gateway.logged("replica"))] == ["serving"]


async def test_a_dead_replica_loses_no_request_and_is_readmitted(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine))
    async with gateway.under_load() as statuses:
        await engine.kill()
        await gateway.wait_for_replicas("state", "down", "serving")
        engine.received.clear()
        await engine.start()
        await until(lambda: engine.received)
    assert set(statuses) == {200}


async def test_a_model_that_is_loading_gets_503_and_is_not_listed(serve, engine):
    await engine.kill()
    gateway = await serve(model(engine))
    response = await gateway.post(chat())
    assert (response.status, response.headers["retry-after"]) == (503, "5")
    assert [(await gateway.get(path)).status for path in ("/health", "/ready")] == [200, 503]
    assert (await gateway.get("/v1/models")).json["data"] == []
    await engine.start()
    await gateway.wait_for_replicas("state", "serving")
    assert (await gateway.get("/ready")).status == 200


async def test_a_draining_engine_finishes_its_streams(gateway, engine):
    finish = asyncio.Event()
    engine.handler = streams(event("a"), finish, DONE)
    async with gateway.open(chat(stream=True)) as response:
        engine.pages["/health"] = responds(503, b"")
        await gateway.wait_for_replicas("state", "down")
        finish.set()
        assert await response.read() == event("a") + DONE


@pytest.mark.parametrize("health", [hangs, responds(200, b"")], ids=["frozen process", "hung core"])
async def test_a_hung_replica_is_ejected_and_its_requests_move(serve, engine, second_engine, health):
    gateway = await serve(model(engine, second_engine), checks={"health-timeout": 1, "health-failures": 2, "hang": 0.5})
    text = await prompt_routed_to(gateway, engine)
    engine.handler = engine.probe = hangs
    engine.pages = {"/health": health, "/metrics": responds(200, b"vllm:generation_tokens_total 7.0\n")}
    assert (await gateway.post(chat(text))).status == 200
    await gateway.wait_for_replicas("state", "down", "serving")
    engine.probe, engine.pages["/health"] = says("Hello"), responds(200, b"")
    await gateway.wait_for_replicas("state", "serving", "serving")


async def test_the_headers_of_new_streams_do_not_hide_a_hung_core(serve, engine, cleanup):
    engine.handler, engine.probe = streams(then="hang"), hangs
    gateway = await serve(model(engine), checks={"hang": 0.3, "health-interval": 0.3})

    async def ejected_under_steady_traffic():
        await cleanup.enter_async_context(gateway.raw(raw_request(chat(stream=True))))
        return await gateway.replicas("problem") == ["it answers /health but generates nothing"]

    await until(ejected_under_steady_traffic, pause=0.1)


async def test_a_lone_replica_that_freezes_briefly_keeps_its_requests(serve, engine):
    finish = asyncio.Event()
    engine.handler = waits_for(finish)
    gateway = await serve(model(engine), checks={"health-timeout": 0.5, "health-failures": 1})
    await gateway.wait_for_replicas("state", "serving")
    request = asyncio.create_task(gateway.post(chat()))
    await until(lambda: engine.active)
    engine.pages["/health"] = hangs
    await gateway.wait_for_replicas("state", "down")
    finish.set()
    assert (await request).status == 200


async def test_a_saturated_replica_is_not_taken_for_a_hung_one(serve, engine):
    async def counters(request):
        return await responds(200, b"vllm:generation_tokens_total %d.0\n" % len(engine.probes))(request)

    finish = asyncio.Event()
    engine.handler, engine.probe, engine.pages["/metrics"] = waits_for(finish), hangs, counters
    gateway = await serve(model(engine), checks={"hang": 0.1})
    request = asyncio.create_task(gateway.post(chat()))
    await until(lambda: len(engine.probes) >= 3)
    assert await gateway.replicas("state") == ["serving"]
    finish.set()
    assert (await request).status == 200


@pytest.mark.parametrize("handler", [hangs, streams(event("a"), then="hang")], ids=["waiting", "streaming"])
async def test_client_disconnects_close_upstream_connections(serve, engine, second_engine, handler, cleanup):
    engine.handler = second_engine.handler = handler
    gateway = await serve(model(engine, second_engine, **{"replica-concurrency": 40}))
    clients = [await cleanup.enter_async_context(gateway.raw(raw_request(chat(f"{n}")))) for n in range(100)]
    await until(lambda: engine.active + second_engine.active == 80)
    await gateway.wait_for_metric(20, "queued_requests")
    for _, writer in clients:
        writer.close()
    await gateway.wait_for_metric(100, "requests_total", status="499")
    await until(lambda: engine.active + second_engine.active == 0)
    assert (await gateway.replicas("load"), await gateway.metric("queued_requests")) == ([0, 0], 0)


async def test_a_disconnect_after_a_large_body_is_detected(gateway, engine):
    engine.handler = hangs
    for size in (70_000, 200_000, 3_000_000):
        async with gateway.raw(raw_request(chat("x" * size))):
            await until(lambda: engine.active)
        await until(lambda: not engine.active)


async def test_overload_waits_in_a_bounded_queue_and_then_gets_503(serve, engine):
    finish = asyncio.Event()
    engine.handler = waits_for(finish)
    gateway = await serve(model(engine, queue=2, **{"replica-concurrency": 1}), timeouts={"queue": 60})
    admitted = []
    for number in range(3):
        admitted.append(asyncio.create_task(gateway.post(chat(f"{number}"))))
        await (gateway.wait_for_metric(number, "queued_requests") if number else until(lambda: engine.active))
    rejected = await gateway.post(chat())
    assert (rejected.status, rejected.error["code"], rejected.headers["retry-after"]) == (503, "overloaded", "1")
    finish.set()
    assert [(await request).status for request in admitted] == [200] * 3
    assert [got.body[-5:-4] for got in engine.received] == [b"0", b"1", b"2"]


async def test_a_queued_request_times_out(serve, engine):
    engine.handler = hangs
    gateway = await serve(model(engine, **{"replica-concurrency": 1}), timeouts={"queue": 0.1})
    async with gateway.raw(raw_request(chat())):
        await until(lambda: engine.active)
        assert "no slot came free in 0.1 s" in (await gateway.post(chat())).error["message"]


def streams_megabytes(megabytes, sent):
    async def handler(request):
        response = await begin_stream(request)
        for _ in range(megabytes * 10):
            await response.write(event("x" * 100_000))
            sent.append(None)
        await response.write(DONE)
        return response

    return handler


async def test_a_slow_reader_applies_backpressure_and_loses_nothing(gateway, engine):
    sent = []
    engine.handler = streams_megabytes(100, sent)
    before = gateway.resident_mb
    async with gateway.open(chat(stream=True)) as response:
        await asyncio.sleep(1)
        assert len(sent) < 500
        assert gateway.resident_mb - before < 20
        size = sum([len(piece) async for piece in response.content.iter_any()])
    assert size == 1000 * len(event("x" * 100_000)) + len(DONE)


async def test_a_client_that_stops_reading_is_dropped(serve, engine):
    engine.handler = streams_megabytes(1000, [])
    gateway = await serve(model(engine), timeouts={"slow-reader": 0.2})
    async with gateway.raw(raw_request(chat(stream=True))):
        [line] = await until(lambda: gateway.logged("request"))
        assert line["error"] == "slow_reader"
        await until(lambda: not engine.active)


@pytest.mark.parametrize("in_time", [True, False])
async def test_sigterm_drains_streams(serve, engine, in_time):
    finish = asyncio.Event()
    engine.handler = streams(event("a"), finish, DONE)
    gateway = await serve(model(engine), timeouts={"drain": 60 if in_time else 0.2})
    async with gateway.open(chat(stream=True)) as response:
        os.kill(gateway.process.pid, signal.SIGTERM)
        await until(lambda: gateway.logged("draining"))
        if in_time:
            finish.set()
        body = await response.read()
    assert body == event("a") + DONE if in_time else b'"code":"shutting_down"}}\n\n' in body
    await until(lambda: gateway.process.exitcode is not None)
    assert gateway.process.exitcode == 0
