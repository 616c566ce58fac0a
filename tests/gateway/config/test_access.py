"""Authentication, per-key limits, and rejected request bodies."""

import asyncio

from tests.gateway.fake_engine import hangs
from tests.gateway.harness import chat, model, raw_request, until

KEYS = {"admin": "sk-admin", "team": {"key": "sk-team", "models": ["open"]}}


async def test_everything_but_probes_and_metrics_needs_a_key(serve, engine):
    gateway = await serve(model(engine), environment={"PATCHBAY_API_KEYS": "sk-one, sk-two,"})
    for key in (None, "sk-on", "sk-one2", "sk-one, sk-two"):
        assert (await gateway.post(chat(), key=key)).status == 401
    paths = ("/v1/models", "/v1/models/m", "/status", "/v1/responses/resp_1", "/health", "/ready", "/metrics")
    assert [(await gateway.get(path)).status for path in paths] == [401] * 4 + [200] * 3
    assert engine.received == []
    assert (await gateway.post(chat(), key="sk-one")).status == 200
    assert (await gateway.post(chat(), "/v1/messages", headers={"x-api-key": "sk-two"})).status == 200
    assert (await gateway.post(chat(), "/v1/messages")).error["type"] == "authentication_error"
    assert "sk-" not in repr(engine.received)


async def test_metrics_can_need_a_key(serve, engine):
    gateway = await serve(model(engine), keys=KEYS | {"team": "sk-team"}, protect_metrics=True)
    assert [(await gateway.get("/metrics", key=key)).status for key in (None, "sk-team")] == [401, 200]


async def test_a_key_sees_and_reaches_only_its_models(serve, engine, second_engine):
    models = {"open": model(engine), "secret": model(second_engine, aliases="org/secret")}
    gateway = await serve(models=models, keys=KEYS, key="sk-team")
    for name in ("secret", "org/secret", "absent"):
        response = await gateway.post(chat(model=name))
        assert (response.status, response.error["message"].endswith("Models you can use: open.")) == (404, True)
    for body in (b'{"model":"open","model":"secret"}', b'{"model":"secret","mod\\u0065l":"open"}'):
        assert (await gateway.post(body)).error["message"] == "The body gives 'model' more than once."
    assert [card["id"] for card in (await gateway.get("/v1/models")).json["data"]] == ["open"]
    assert b"secret" not in (await gateway.get("/status")).body
    assert engine.received == second_engine.received == []
    assert (await gateway.post(chat(model="secret"), key="sk-admin")).status == 200


async def test_a_rate_limit_sends_retry_after_and_affects_no_other_key(serve, engine):
    gateway = await serve(model(engine), keys={"a": {"key": "a", "requests-per-minute": 2}, "b": "b"})
    responses = [await gateway.post(chat(), key=key) for key in "aaab"]
    assert [response.status for response in responses] == [200, 200, 429, 200]
    assert 1 < int(responses[2].headers["retry-after"]) <= 30


async def test_a_disconnect_frees_the_keys_concurrency(serve, engine):
    gateway = await serve(model(engine), keys={"a": {"key": "a", "concurrency": 1}}, key="a")
    normal, engine.handler = engine.handler, hangs
    first = asyncio.create_task(gateway.post(chat()))
    await until(lambda: engine.active)
    rejected = await gateway.post(chat())
    assert (rejected.status, rejected.headers["retry-after"]) == (429, "1")
    first.cancel()
    await until(lambda: not engine.active)
    engine.handler = normal
    assert (await gateway.post(chat())).status == 200


async def test_invalid_bodies_get_a_clear_error(gateway, engine):
    cases = {
        b"": "not valid JSON",
        b'{"model": "m", "messages": [': "not valid JSON",
        b'{"model": "m"} {}': "not valid JSON",
        b'["m"]': "must be a JSON object",
        b'{"model": ["m"]}': "'model' must be a string",
        b'{"model": "m", "a": %b}' % (b"[" * 50_000 + b"]" * 50_000): "nested too deeply",
        b'{"model": "m"%b}' % (b',"a":1' * 2000): "more than 1024 top-level fields",
    }
    for body, problem in cases.items():
        response = await gateway.post(body)
        assert (response.status, problem in response.error["message"]) == (400, True), response.body
    assert (await gateway.post(chat(), "/v1/audio/transcriptions")).status == 400
    assert (await gateway.post(chat(), headers={"content-encoding": "gzip"})).status == 415
    assert engine.received == []


async def test_a_body_past_64_mib_is_rejected_before_it_is_sent(gateway):
    async with gateway.raw(raw_request(b"", length=64 * 2**20 + 1)) as (reader, _):
        assert b" 413 " in await reader.readline()


async def test_a_body_of_undeclared_length_is_rejected_at_the_limit(serve, engine):
    async def pieces():
        for _ in range(30):
            yield b" " * 100_000

    gateway = await serve(model(engine), limits={"body-mib": 1})
    assert (await gateway.post(pieces())).error["message"] == "The body is larger than the limit of 1 MiB."


async def test_all_bodies_together_have_a_limit(serve, engine):
    gateway = await serve(model(engine), limits={"body-mib": 1, "buffered-mib": 1})
    normal, engine.handler, large = engine.handler, hangs, chat("x" * 700_000)
    async with gateway.raw(raw_request(large)):
        await until(lambda: engine.active)
        assert (await gateway.post(large)).error["code"] == "overloaded"
    await until(lambda: not engine.active)
    engine.handler = normal
    assert (await gateway.post(large)).status == 200


async def test_stalled_and_slow_uploads_time_out(serve, engine):
    gateway = await serve(model(engine), timeouts={"upload-stall": 0.5, "upload": 1})
    async with gateway.raw(raw_request(b'{"model"', length=100)) as (reader, _):
        assert b"upload_stalled" in await reader.read()
    async with gateway.raw(raw_request(b"{", length=10_000)) as (reader, writer):
        response = asyncio.create_task(reader.readline())
        await until(lambda: response.done() or writer.write(b" "), seconds=20)
    await gateway.wait_for_metric(2, "requests_total", status="408")
    await asyncio.gather(response, return_exceptions=True)
    async with gateway.raw(b"POST /v1/chat/completions HTTP/1.1\r\nhost: ") as (reader, _):
        assert await asyncio.wait_for(reader.read(), 30) == b""


async def test_endless_headers_are_rejected(gateway):
    async with gateway.raw(b"GET /health HTTP/1.1\r\nx: ") as (reader, writer):
        response = asyncio.create_task(reader.readline())
        await until(lambda: response.done() or writer.write(b"x" * 70_000), seconds=5)
        assert b" 400 " in response.result()
