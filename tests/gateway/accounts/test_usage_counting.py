"""How each kind of response from an engine without metering is counted."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.gateway.api.usage import find_usage
from serving.gateway.wire.sse import EventStream
from tests.gateway.fake_engine import DONE, USAGE, event, hangs, responds, streams
from tests.gateway.harness import chat, hypothesis_settings, model, until

FINISH = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
LAST = b'data: {"choices":[],"usage":%b,"system_fingerprint":"v1"}\n\n' % json.dumps(USAGE).encode()
EVENTS = {
    "chat": b'data: {"id":"c","choices":[{"index":0,"delta":{"content":%b}}]}\n\n',
    "tool": b'data: {"id":"c","choices":[{"delta":{"tool_calls":[{"function":{"arguments":%b}}]}}]}\n\n',
    "responses": b'event: response.output_text.delta\ndata: {"delta":%b,"item_id":"i"}\n\n',
    "messages": b'event: content_block_delta\ndata: {"delta":{"type":"thinking_delta","thinking":%b}}\n\n',
}
ONE_REQUEST = [1, 11, 5, 7, 0, 0]


async def recorded_usage(gateway):
    await until(lambda: gateway.metric("requests_total"))
    return await gateway.used()


@pytest.mark.parametrize("options", [{}, {"stream_options": None}, {"stream_options": {"include_usage": "no"}}])
@pytest.mark.parametrize("stream", [True, "yes"])
async def test_a_stream_that_asked_for_no_usage_is_counted_and_gets_none(gateway, engine, stream, options):
    engine.handler = streams(event('"usage": {"prompt_tokens": 1}'), FINISH, LAST, DONE)
    response = await gateway.post(chat(stream=stream, **options))
    with_fingerprint = FINISH.replace(b"]}", b'],"system_fingerprint":"v1"}')
    assert response.body == event('"usage": {"prompt_tokens": 1}') + with_fingerprint + DONE
    assert json.loads(engine.received[0].body) == chat(stream=stream, stream_options={"include_usage": True})
    assert await recorded_usage(gateway) == ONE_REQUEST


async def test_a_stream_that_asked_for_usage_is_forwarded_unchanged(gateway, engine):
    engine.handler = streams(event("a"), FINISH + LAST + DONE)
    body = json.dumps(chat(stream=True, stream_options={"include_usage": True})).encode()
    assert (await gateway.post(body)).body == event("a") + FINISH + LAST + DONE
    assert engine.received[0].body == body
    assert await recorded_usage(gateway) == ONE_REQUEST


async def test_usage_that_an_engine_forces_into_each_chunk_is_kept_from_the_client(gateway, engine):
    engine.handler = streams(event("a", usage=USAGE), event("b", usage=USAGE), LAST, DONE)
    assert (await gateway.post(chat(stream=True))).body == event("a") + event("b") + DONE


async def test_a_broken_stream_counts_a_token_for_each_byte_of_its_prompt_and_text(gateway, engine):
    engine.handler = streams(event("a"), event("b" * 500) + event("c"), then="die")
    body = json.dumps(chat("a " * 1000, stream=True)).encode()
    assert (await gateway.post(body)).last_event["error"]["code"] == "engine_failed"
    requests, prompt, _, output, estimated, _ = await recorded_usage(gateway)
    assert (requests, output, estimated) == (1, 502, 1)
    assert len(body) <= prompt < 1.1 * len(body)
    assert (await until(lambda: gateway.logged("request")))[0]["estimated"]


@hypothesis_settings
@given(st.lists(st.text(max_size=40), min_size=1, max_size=60), st.sampled_from(list(EVENTS)), st.booleans())
def test_a_streams_events_bound_its_tokens(texts, api, escaped):
    events = EventStream()
    for text in texts:
        events.feed(EVENTS[api] % json.dumps(text, ensure_ascii=escaped).encode())
    assert sum(len(text.encode()) for text in texts) <= events.max_tokens()
    assert events.max_tokens() <= max(len(texts), sum(len(json.dumps(text)) for text in texts))


async def test_an_abandoned_stream_is_counted_exactly_if_its_usage_had_arrived(gateway, engine):
    engine.handler = streams(event("a") + FINISH + LAST, then="hang")
    async with gateway.open(chat(stream=True)) as response:
        await response.content.readline()
        response.close()
    assert await recorded_usage(gateway) == ONE_REQUEST


async def test_an_abandoned_stream_is_charged_for_tokens_the_engine_may_have_buffered(gateway, engine):
    engine.handler = streams(event("a"), then="hang")
    async with gateway.open(chat(stream=True, stream_interval=9999, max_tokens=300, n=2)) as response:
        await response.content.readline()
        await asyncio.sleep(0.2)
        response.close()
    assert (await recorded_usage(gateway))[3:5] == [600, 1]


@pytest.mark.parametrize("media", [True, False], ids=["image", "text"])
async def test_an_abandoned_request_is_charged_max_tokens_and_media_is_not_text(gateway, engine, media):
    engine.handler, url = hangs, "data:image/png;base64," + "iVBO" * 250_000
    content = [{"type": "image_url", "image_url": {"url": url}}] if media else url
    request = asyncio.create_task(gateway.post(chat(content, max_tokens="5000")))
    await until(lambda: engine.active)
    request.cancel()
    requests, prompt, _, output, estimated, _ = await recorded_usage(gateway)
    assert (requests, output, estimated) == (1, 5000, 1)
    assert 16384 < prompt < 40_000 if media else prompt > len(url)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [({"status": "completed", "usage": USAGE}, ONE_REQUEST[3:5]), ({"status": "cancelled"}, [20, 1])],
)
async def test_a_background_response_is_counted_when_it_ends(serve, engine, ending, expected):
    gateway = await serve(model(engine, stored_responses=True))
    engine.handler = engine.pages["/v1/responses/resp_1"] = responds(200, b'{"id": "resp_1", "status": "queued"}')
    response = await gateway.post({"input": "Hi", "background": "on", "max_output_tokens": 20}, "/v1/responses")
    assert (response.json["status"], await gateway.replicas("load"), await gateway.used()) == ("queued", [1], [0] * 6)
    engine.pages["/v1/responses/resp_1"] = responds(200, json.dumps(ending).encode())
    assert (await recorded_usage(gateway))[3:5] == expected
    await gateway.wait_for_replicas("load", 0)


@pytest.mark.parametrize("fields", [{"stream": "maybe"}, {"n": 1.5}, {"n": "0" * 3000 + "9"}, {"max_tokens": []}])
async def test_an_invalid_value_does_not_reach_the_engine(gateway, engine, fields):
    response = await gateway.post(chat(**fields))
    assert (response.status, engine.received) == (400, [])
    assert f"'{next(iter(fields))}' must be" in response.error["message"]


async def test_usage_is_found_at_the_start_of_a_large_response(gateway, engine):
    engine.handler = responds(200, json.dumps({"usage": USAGE, "prompt_token_ids": [12345] * 300_000}).encode())
    await gateway.post(chat())
    assert await recorded_usage(gateway) == ONE_REQUEST


async def test_a_retry_counts_once_and_a_rejection_not_at_all(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine, routing="round-robin"))
    engine.handler = responds(503, b"{}")
    assert [(await gateway.post(chat())).status for _ in range(2)] == [200, 200]
    engine.handler = second_engine.handler = responds(400, b"{}")
    assert [(await gateway.post(chat(model=name))).status for name in ("m", "other")] == [400, 404]
    assert await gateway.metric("retries_total")
    assert await gateway.used() == [2 * count for count in ONE_REQUEST]


async def test_every_route_is_counted(gateway, engine):
    engine.handler = responds(200, b'{"usage":{"prompt_tokens":9,"total_tokens":9}}')
    pooling = ["/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"]
    for path in pooling:
        assert (await gateway.post({"model": "m", "priority": -5}, path)).status == 200
    assert [(each.target, json.loads(each.body)["priority"]) for each in engine.received] == [(p, 0) for p in pooling]
    engine.handler = responds(200, b"{}")
    await gateway.post({"model": "m"}, "/tokenize")
    async with gateway.session.ws_connect("/v1/realtime") as session:
        await session.send_json({"type": "response.done", "usage": {"input_tokens": 100, "output_tokens": 20}})
        await session.receive()
    assert await gateway.used() == [10, 8 * 9 + 100, 0, 20, 0, 0]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize(("details", "cached"), [(None, 0), ({"cached_tokens": None}, 0), ({"cached_tokens": 5}, 5)])
def test_usage_reads_the_same_however_it_is_spaced(separators, details, cached):
    usage = {"prompt_tokens": 11, "total_tokens": 18, "completion_tokens": 7, "prompt_tokens_details": details}
    assert find_usage(json.dumps({"usage": usage}, separators=separators).encode()) == (11, 7, cached)
