"""Routes, bodies, streams and headers pass through the gateway unchanged."""

import base64
import json

import aiohttp
import anthropic
import openai
import pytest

from tests.gateway.fake_engine import DONE, event, responds, says, streams
from tests.gateway.harness import CHAT, chat, model

JSON_ROUTES = [
    *(CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/v1/embeddings"),
    *("/tokenize", "/detokenize", "/v1/audio/speech"),
]
ADMIN_ROUTES = [
    *("/sleep", "/collective_rpc", "/reset_prefix_cache", "/v1/load_lora_adapter", "/start_profile", "/invocations"),
    *("/scale_elastic_ep", "/v1/omni/sleep", "/v1/images/edits", "/v1/videos", "/server_info", "/docs"),
    *("/v1/chat/completions/render", "/v1/responses/..%2F..%2Fsleep", "/v1/chat/completions%2F..%2F..%2F..%2Fsleep"),
]


async def test_every_json_route_passes_both_ways_byte_for_byte(gateway, engine):
    body = (
        '{ "messages": [{"role": "critic", "content": [{"type": "audio_url", "audio_url": {"url": "data:,é"}}]}],\n'
        '"return_token_ids": true, "modalities": ["audio"], "speaker": "Ethan", "temperature": 1.00,\t'
        '"response_format": {"json_schema": {"properties": {"zebra": {}, "apple": {}}}}, "model": "m" }'
    ).encode()
    upstream_body = b'{"z": 1.10,  "a": "\\u00e9"}'
    engine.handler = responds(200, upstream_body, **{"x-vllm-omni-input-tokens": "3"})
    for path in JSON_ROUTES:
        response = await gateway.post(body, path)
        assert (response.status, response.body, response.headers["x-vllm-omni-input-tokens"]) == (
            200,
            upstream_body,
            "3",
        )
    assert [(got.target, got.body) for got in engine.received] == [(path, body) for path in JSON_ROUTES]


async def test_no_other_route_reaches_an_engine(gateway, engine):
    for path in ADMIN_ROUTES:
        async with gateway.raw(f'POST {path} HTTP/1.1\r\ncontent-length: 13\r\n\r\n{{"model":"m"}}'.encode()) as (
            got,
            _,
        ):
            assert b" 404 " in await got.readline(), path
    assert (await gateway.post(chat(), "/v1/audio/voices")).status == 405
    assert "Did you mean /v1/chat/completions?" in (await gateway.post(chat(), "/chat/completions")).error["message"]
    assert engine.received == []


async def test_a_stream_arrives_unchanged_when_cut_inside_a_character(gateway, engine):
    whole = event("日本語", modality="audio") + b": keep-alive\r\n\r\n" + event("b") + DONE
    cut = whole.index("本".encode()) + 1
    engine.handler = streams(whole[:cut], whole[cut:-1], whole[-1:])
    assert (await gateway.post(chat(stream=True))).body == whole


async def test_events_are_forwarded_without_waiting_for_the_next(gateway, engine):
    engine.handler = streams(event("a"), event("b"), then="hang")
    async with gateway.open(chat(stream=True)) as response:
        assert await response.content.readexactly(2 * len(event("a"))) == event("a") + event("b")


async def test_audio_and_large_responses_are_forwarded(gateway, engine):
    engine.handler = streams(b"RIFF\n\n\x00", bytes(range(256)) * 5000, content_type="audio/wav")
    response = await gateway.post({"model": "m", "input": "Hi"}, "/v1/audio/speech")
    assert (response.headers["content-type"], response.body) == (
        "audio/wav",
        b"RIFF\n\n\x00" + bytes(range(256)) * 5000,
    )
    engine.handler = says("long " * 2**20)
    assert (await gateway.post(chat())).json["choices"][0]["message"]["content"] == "long " * 2**20


async def test_an_upload_is_routed_by_a_model_field_after_the_file(serve, engine, second_engine):
    gateway = await serve(models={"text": model(engine), "ears": model(second_engine)})
    decoy = b'RIFF\x00\xff\r\nContent-Disposition: form-data; name="model"\r\n\r\ntext\r\n'
    body = (
        b'--b0\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n' + decoy + b"\r\n"
        b'--b0\r\nContent-Disposition: form-data; name="model"\r\n\r\nears\r\n--b0--\r\n'
    )
    headers = {"content-type": "multipart/form-data; boundary=b0"}
    assert (await gateway.post(body, "/v1/audio/transcriptions", headers=headers)).status == 200
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        await client.audio.translations.create(model="ears", file=("a.wav", decoy))
    assert (second_engine.received[0].body, second_engine.received[0].headers["content-type"]) == (
        body,
        headers["content-type"],
    )
    assert (len(engine.received), len(second_engine.received)) == (0, 2)


async def test_a_ten_megabyte_image_is_served(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine))
    url = "data:image/png;base64," + base64.b64encode(bytes(10 * 2**20)).decode()
    body = json.dumps(chat([{"type": "image_url", "image_url": {"url": url}}])).encode()
    assert (await gateway.post(body)).status == 200
    assert [got.body for got in engine.received + second_engine.received] == [body]


async def test_only_listed_headers_reach_the_engine(serve, engine):
    gateway = await serve(model(engine, **{"engine-key": "inner"}), keys={"team": "outer"}, key="outer")
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    sent = {"traceparent": trace, "x-request-id": "r-1", "x-api-key": "outer", "cookie": "a", "x-vllm-priority": "-9"}
    response = await gateway.post(chat(), f"{CHAT}?api_key=outer&beta=true", headers=sent)
    [got] = engine.received
    assert got.target == f"{CHAT}?beta=true"
    assert (got.headers["traceparent"], got.headers["authorization"]) == (trace, "Bearer inner")
    assert got.headers["x-request-id"] == response.headers["x-request-id"] == "r-1"
    assert not {"x-api-key", "cookie"} & got.headers.keys()
    assert got.headers["x-vllm-priority"] != "-9"
    assert len((await gateway.post(chat(), headers={"x-request-id": "two words"})).headers["x-request-id"]) == 32


async def test_aliases_route_and_an_ambiguous_one_is_rejected(serve, engine, second_engine):
    models = {"a": model(engine, aliases=["org/a", "org/both", "b"]), "b": model(second_engine, aliases="org/both")}
    gateway = await serve(models=models, keys={"all": "k1", "one": {"key": "k2", "models": "b"}}, key="k1")
    await gateway.post(chat(model="org/a"))
    await gateway.post(chat(model="b"))
    await gateway.post(chat(model="org/both"), key="k2")
    assert (len(engine.received), len(second_engine.received)) == (1, 2)
    rejected = await gateway.post(chat(model="org/both"))
    assert (rejected.status, rejected.error["code"]) == (400, "model_ambiguous")
    assert "a, b" in rejected.error["message"]


async def test_the_model_may_be_left_out_only_when_there_is_one(serve, gateway, engine, second_engine):
    assert (await gateway.post({"prompt": "Hi"}, "/tokenize")).status == 200
    two = await serve(models={"a": model(engine), "b": model(second_engine)})
    assert (await two.post({"prompt": "Hi"}, "/tokenize")).error["code"] == "model_required"
    assert (await two.get("/v1/audio/voices?model=b")).status == 200
    assert second_engine.received[0].target == "/v1/audio/voices?model=b"


async def test_errors_and_model_lists_suit_each_client(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        assert [entry.id async for entry in client.models.list()] == ["m"]
        assert (await client.models.retrieve("m")).id == "m"
        with pytest.raises(openai.NotFoundError, match="Models you can use: m") as raised:
            await client.chat.completions.create(**chat(model="other"))
        assert (raised.value.code, raised.value.type) == ("model_not_found", "invalid_request_error")
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none") as client:
        assert [entry.display_name async for entry in client.models.list()] == ["m"]
        with pytest.raises(anthropic.NotFoundError) as raised:
            await client.messages.create(**chat(model="other", max_tokens=1))
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")
        assert raised.value.request_id


async def test_each_client_raises_when_its_stream_breaks(gateway, engine):
    async def drain(stream):
        return [item async for item in await stream]

    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        engine.handler = streams(event("a"), b'data: {"cho', then="die")
        with pytest.raises(openai.APIError, match="The response is incomplete"):
            await drain(client.chat.completions.create(**chat(stream=True)))
        engine.handler = streams(b'event: response.created\ndata: {"type":"response.created"}\n\n', then="die")
        with pytest.raises(openai.APIError, match="The response is incomplete"):
            await drain(client.responses.create(model="m", input="Hi", stream=True))
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none") as client:
        engine.handler = streams(b'event: ping\ndata: {"type":"ping"}\n\n', then="die")
        with pytest.raises(anthropic.APIStatusError, match="The response is incomplete"):
            await drain(client.messages.create(**chat(stream=True, max_tokens=1)))


async def test_truncated_audio_is_an_error_for_the_client(gateway, engine):
    engine.handler = streams(b"RIFF", then="die", content_type="audio/wav")
    with pytest.raises(aiohttp.ClientPayloadError):
        await gateway.post({"model": "m", "input": "Hi"}, "/v1/audio/speech")
