"""Metrics and logs."""

import json

import pytest

from serving.gateway.api.usage import Usage, find_usage
from tests.gateway.fake_engine import DONE, USAGE, event, says, streams
from tests.gateway.harness import chat, model, until


@pytest.mark.parametrize(
    ("response", "usage"),
    [
        ({"usage": USAGE}, Usage(11, 7, 5)),
        ({"usage": {"prompt_tokens": 4, "total_tokens": 4}}, Usage(4, 0, 0)),
        (
            {"usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 2}, "output_tokens": 1}},
            Usage(9, 1, 2),
        ),
        ({"usage": {"input_tokens": 0, "output_tokens": 3, "cache_read_input_tokens": 16}}, Usage(16, 3, 16)),
        ({"usage": None}, None),
        ({"content": json.dumps({"usage": USAGE})}, None),
    ],
)
def test_usage_is_found_in_each_api(response, usage):
    assert find_usage(json.dumps(response).encode()) == usage


async def test_requests_tokens_and_ttft_are_recorded(serve, engine):
    gateway = await serve(
        model(engine, aliases="org/m"), keys={'the "A" team': {"key": "sk-a", "admin": True}}, key="sk-a"
    )
    await gateway.post(chat(model="org/m"))
    engine.handler = streams(event("a", usage=None), event("", usage=USAGE), DONE)
    await gateway.post(chat(stream=True))
    labels = {"model": "m", "key": 'the "A" team'}
    assert await gateway.metric("requests_total", route="/v1/chat/completions", status="200", **labels) == 2
    tokens = [await gateway.metric("tokens_total", kind=kind, **labels) for kind in ("prompt", "completion", "cached")]
    assert tokens == [22, 14, 10]
    assert await gateway.metric("time_to_first_token_seconds_count", model="m") == 1
    assert await gateway.metric("request_duration_seconds_bucket", le="+Inf") == 2


async def test_ttft_of_a_responses_stream_ends_at_its_first_delta(gateway, engine):
    created, delta = (b"event: response.%b\ndata: {}\n\n" % name for name in (b"created", b"output_text.delta"))
    for expected, engine.handler in enumerate([streams(created), streams(created, delta)]):
        await gateway.post({"model": "m", "input": "Hi", "stream": True}, "/v1/responses")
        assert await gateway.metric("time_to_first_token_seconds_count") == expected


async def test_nothing_that_a_client_sends_reaches_labels_or_logs(serve, engine):
    gateway = await serve(model(engine), keys={"team": {"key": "sk-private", "admin": True}}, key="sk-private")
    engine.handler = says("private reply")
    trace = "0af7651916cd43dd8448eb211c80319c"
    served = await gateway.post(chat("private prompt"), headers={"traceparent": f"00-{trace}-b7ad6b7169203331-01"})
    await gateway.post(chat(model="private-model"))
    await gateway.post(chat(), "/private-path?key=sk-private")
    await gateway.get("/v1/responses/private-id")
    await gateway.post(chat(), key="sk-private-guess")
    await gateway.post(b'{"private": ')
    await until(lambda: len(gateway.logged("request")) == 6)
    assert "private" not in gateway.log + (await gateway.get("/metrics")).body.decode()
    expected = {"request_id": served.headers["x-request-id"], "trace_id": trace, "key": "team", "replica": engine.url}
    assert (expected | {"status": 200, "prompt_tokens": 11}).items() <= gateway.logged("request")[0].items()
