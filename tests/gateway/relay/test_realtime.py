"""Client secrets, and the timing of spoken responses."""

import asyncio
import base64
import json
import random
import time

import openai
import pytest
from websockets.exceptions import InvalidStatus

from serving.gateway.accounts.callers import Keyring
from serving.gateway.accounts.client_secrets import ClientSecrets
from serving.gateway.api.errors import ApiError
from tests.gateway.harness import chat, model, until
from tests.gateway.relay.test_websocket import close_code, session

ROUTE = "/v1/realtime/client_secrets"
SHARED = {"PATCHBAY_ENGINE_KEY": "the-engines-key"}


async def new_secret(gateway, key, **settings):
    return (await gateway.post({"session": settings}, ROUTE, key=key)).json["value"]


async def rejection(gateway, secret, target="/v1/realtime?model=m"):
    with pytest.raises(InvalidStatus) as rejected:
        await session(gateway, target, secret)
    return json.loads(rejected.value.response.body)["error"]["code"]


async def test_a_secret_opens_its_session_on_any_gateway_and_is_billed_to_its_key(serve, engine, second_engine):
    models = {"m": model(engine), "other": model(second_engine)}
    first, second = [await serve(models=models, keys={"a": "sk-a"}, key="sk-a", environment=SHARED) for _ in range(2)]
    settings = {"type": "realtime", "instructions": "Sé breve. " * 2000}
    async with openai.AsyncOpenAI(base_url=f"{first.url}/v1", api_key="sk-a") as client:
        secret = await client.realtime.client_secrets.create(session=settings | {"model": "m"})
    assert secret.expires_at == pytest.approx(time.time() + 600, abs=60)
    protocols = ["realtime", f"openai-insecure-api-key.{secret.value}"]
    async with session(second, "/v1/realtime?model=other", subprotocols=protocols) as socket:
        await socket.send("next")
        assert json.loads(await socket.recv()) == {"type": "session.update", "session": settings}
        assert await socket.recv() == "next"
    assert (len(engine.received), second_engine.received) == (1, [])
    [line] = await until(lambda: second.logged("request"))
    assert (line["key"], line["model"]) == ("a", "m")
    assert secret.value not in repr(engine.received) + first.log + second.log


async def test_a_secret_reaches_only_realtime_and_only_its_keys_models(serve, engine):
    models, keys = {"m": model(engine), "other": model(engine)}, {"a": {"key": "sk-a", "models": "m", "admin": True}}
    gateway = await serve(models=models, keys=keys)
    secret = await new_secret(gateway, "sk-a")
    assert (await gateway.post(chat(), key=secret)).status == 401
    assert (await gateway.post({}, ROUTE, key=secret)).status == 401
    assert (await gateway.get("/status", key=secret)).status == 401
    assert await rejection(gateway, secret, "/v1/audio/speech/stream?model=m") == "invalid_api_key"
    assert await rejection(gateway, secret, "/v1/realtime?model=other") == "model_not_found"
    assert (await gateway.post({"session": {"model": "other"}}, ROUTE, key="sk-a")).status == 404


async def test_a_secret_ends_when_its_key_is_rotated(serve, engine):
    gateway = await serve(model(engine), keys={"a": {"key": ["sk-old", "sk-new"]}})
    old, new = [await new_secret(gateway, key) for key in ("sk-old", "sk-new")]
    async with session(gateway, key=old) as ended, session(gateway, key=new) as kept:
        async with gateway.reloading():
            gateway.write_config({"m": model(engine)}, keys={"a": "sk-new"})
        for socket in (ended, kept):
            await socket.send("more")
        assert await kept.recv() == "more"
        assert json.loads(await ended.recv())["error"]["code"] == "invalid_api_key"
        assert await close_code(ended) == 1008
    assert await rejection(gateway, old) == "invalid_api_key"


async def test_a_keyless_gateways_secret_ends_when_it_gets_keys(gateway, engine):
    secret = await new_secret(gateway, None, model="m", instructions="Hi")
    async with session(gateway, "/v1/realtime", secret) as socket:
        assert json.loads(await socket.recv())["session"]["instructions"] == "Hi"
    async with gateway.reloading():
        gateway.write_config({"m": model(engine)}, keys={"a": "sk-a"})
    assert await rejection(gateway, secret) == "invalid_api_key"


async def test_a_bad_request_for_a_secret_is_rejected_by_name(gateway):
    noise = random.Random(0).randbytes(10_000).hex()
    for body, status, words in [
        ({"expires_after": {"seconds": 7201}}, 400, "expires_after.seconds"),
        ({"model": "m"}, 400, "`model`"),
        ({"session": {"type": "transcription"}}, 400, "session.type"),
        ({"session": {"model": ["m"]}}, 400, "session.model"),
        (b'{"session": {"a": ' + b"[" * 30_000, 400, "not valid"),
        (b'{"session": {"a": "\xff"}}', 400, "not valid"),
        ({"session": {"instructions": noise}}, 413, "session.update"),
        ({"session": {"instructions": "a" * 70_000}}, 413, "session.update"),
    ]:
        response = await gateway.post(body, ROUTE)
        assert (response.status, words in response.error["message"]) == (status, True), response.body


def test_an_expired_altered_or_foreign_secret_is_not_redeemed():
    secrets, later = ClientSecrets(Keyring(), "one"), int(time.time()) + 60
    token = secrets.issue(b"", later, {"model": "m"}).encode()
    assert secrets.redeem(token).session == {"model": "m"}
    # The last character may hold only bits that decoding drops.
    for at in range(len(token) - 1):
        assert secrets.redeem(token[:at] + (b"A" if token[at] != ord("A") else b"B") + token[at + 1 :]) is None
    assert [ClientSecrets(Keyring(), key).redeem(token) for key in ("two", None)] == [None, None]
    assert ClientSecrets(Keyring(), None).redeem(ClientSecrets(Keyring(), None).issue(b"", later, {}).encode()) is None
    with pytest.raises(ApiError, match="expired"):
        secrets.redeem(secrets.issue(b"", later - 60, {}).encode())


@pytest.mark.parametrize("cause", ["response.create", "input_audio_buffer.speech_stopped"])
async def test_spoken_responses_are_timed_from_the_end_of_the_turn(gateway, cause):
    half_a_second = {"type": "response.output_audio.delta", "delta": base64.b64encode(bytes(24_000)).decode()}
    created, done = {"type": "response.created"}, {"type": "response.done"}
    text_only = [created, {"type": "response.output_text.delta", "delta": "Hello"}, done]
    began = time.monotonic()
    async with session(gateway) as socket:  # The engine echoes each event.
        for event in [{"type": cause}, 0.1, created, half_a_second, 0.1, *[half_a_second] * 3, done, *text_only]:
            if isinstance(event, float):
                await asyncio.sleep(event)
            else:
                await socket.send(json.dumps(event))
                await socket.recv()
    elapsed = time.monotonic() - began
    for name, low, high in (
        ("time_to_first_audio_seconds", 0.1, elapsed - 0.1),
        ("real_time_factor", 0.1, elapsed / 2),
    ):
        assert await gateway.metric(f"{name}_count", model="m") == 1
        assert low <= await gateway.metric(f"{name}_sum", model="m") <= high
