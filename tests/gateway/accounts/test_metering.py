"""Billing from a metered engine's own counts, with failures injected into a fake one."""

import asyncio

import pytest

from serving.plugins.metering.errors import error_event
from tests.gateway.fake_engine import DONE, event, hangs, reports_usage, responds, streams
from tests.gateway.harness import CHAT, chat, model, until

LAST = b'data: {"choices":[],"usage":{"prompt_tokens":11,"completion_tokens":7}}\n\n'


@pytest.fixture
async def gateway(serve, engine):
    engine.meter(reports_usage(30, 40, 20))
    return await serve(model(engine, stored_responses=True), keys={"a": {"key": "a", "concurrency": 1}}, key="a")


async def abandon(gateway, engine, body):
    engine.handler = hangs
    request = asyncio.create_task(gateway.post(body))
    await until(lambda: engine.active)
    request.cancel()
    await until(lambda: gateway.metric("requests_total", status="499"))


async def test_a_non_streaming_response_is_billed_by_a_header_hidden_from_the_client(gateway, engine):
    engine.handler = responds(200, b'{"usage":{"prompt_tokens":1}}', **{"x-patchbay-usage": "5,6,4"})
    forged = {f"x-patchbay-{name}": "00" for name in ("usage-id", "cache-scope", "token-limit")}
    response = await gateway.post(chat(), headers=forged)
    assert (await gateway.used(), "x-patchbay-usage" in response.headers) == ([1, 5, 4, 6, 0, 0], False)
    assert not forged.items() & engine.received[0].headers.items()


async def test_a_stream_and_an_abandoned_request_are_billed_as_the_engine_counted(gateway, engine):
    engine.handler = streams(event("a"), LAST, DONE)
    assert (await gateway.post(chat(stream=True))).body == event("a") + DONE
    await abandon(gateway, engine, chat())
    assert await gateway.used() == [2, 60, 40, 80, 0, 0]
    assert len({got.headers["x-patchbay-usage-id"] for got in engine.received}) == 2


@pytest.mark.parametrize("fault", [responds(404, b"{}"), responds(503, b""), reports_usage(0, 0)])
async def test_a_stream_is_billed_by_its_own_usage_when_the_engine_has_no_counts(gateway, engine, fault):
    engine.meter(fault)
    engine.handler = streams(event("a"), LAST, DONE)
    await gateway.post(chat(stream=True))
    assert await gateway.used() == [1, 11, 0, 7, 0, 0]


async def test_an_abandoned_request_is_estimated_when_the_engine_has_no_counts(gateway, engine):
    engine.meter(responds(503, b""))
    await abandon(gateway, engine, chat(max_tokens=700))
    assert (await gateway.used())[3:5] == [700, 1]


async def test_a_background_response_counts_as_concurrency_and_is_billed_at_shutdown(gateway, engine):
    engine.meter(reports_usage(30, 40, final=False))
    engine.handler = responds(200, b'{"id": "resp_1", "status": "queued"}')
    await gateway.post({"input": "Hi", "background": True, "max_output_tokens": 900}, "/v1/responses")
    assert (await gateway.post(chat())).error["code"] == "concurrency_limit_exceeded"
    await gateway.restart()
    requests, prompt, _, output, *_ = await gateway.used()
    assert (requests, output) == (1, 900)
    assert prompt >= 30


@pytest.mark.parametrize("metered", [True, False])
async def test_a_stream_that_ends_in_an_error_is_logged_as_failed_though_the_client_hangs_up(serve, engine, metered):
    if metered:
        engine.meter(reports_usage(3, 1))
    gateway = await serve(model(engine))
    error = b'data: {"error": {"message": "The core died", "code": 500}}\n\n'
    engine.handler = streams(event("a"), error, DONE, then="end" if metered else "hang")
    async with gateway.open(chat(stream=True)) as response:
        await response.content.readuntil(b"The core died")
        response.close()
    [line] = await until(lambda: gateway.logged("request"))
    assert (line["status"], line["error"]) == (502, "engine_error_event")


async def test_a_stream_that_ends_at_its_budget_is_not_logged_as_the_engines_fault(gateway, engine):
    engine.handler = streams(event("a"), error_event(CHAT, 429, "budget_exceeded", "Spent."))
    await gateway.post(chat(stream=True))
    [line] = await until(lambda: gateway.logged("request"))
    assert (line["status"], line["error"], line["completion_tokens"]) == (429, "budget_exceeded", 40)
