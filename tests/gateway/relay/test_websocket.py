"""WebSocket sessions."""

import json
import os
import signal

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.gateway.fake_engine import reports_usage
from tests.gateway.harness import chat, model, until


def session(gateway, target="/v1/realtime?model=m", key=None, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return connect(gateway.url.replace("http", "ws") + target, additional_headers=headers, proxy=None, **options)


async def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        await socket.recv()
    return closed.value.rcvd.code


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/audio/speech/stream"])
async def test_messages_and_the_close_code_pass_unchanged(gateway, engine, path):
    async with session(gateway, f"{path}?model=m&duplex=0", max_size=None) as socket:
        for message in ('{"type":  "session.update", "é": 1}', bytes(range(256)) * 8000, ""):
            await socket.send(message)
            assert await socket.recv() == message
        assert await gateway.replicas("load") == [1]
        await socket.send("close")
        assert await close_code(socket) == 4001
    assert engine.received[0].target == f"{path}?model=m&duplex=0"
    await gateway.wait_for_replicas("load", 0)


async def test_keys_models_limits_and_the_allow_list_apply(serve, engine):
    keys = {"a": {"key": "sk-a", "models": "m", "concurrency": 1}}
    gateway = await serve(models={"m": model(engine), "secret": model(engine)}, keys=keys, key="sk-a")

    async def rejection(target, key):
        with pytest.raises(InvalidStatus) as rejected:
            await session(gateway, target, key)
        return rejected.value.response.status_code, json.loads(rejected.value.response.body)["error"]["code"]

    assert await rejection("/v1/realtime?model=m", None) == (401, "missing_api_key")
    assert await rejection("/v1/realtime?model=secret", "sk-a") == (404, "model_not_found")
    assert await rejection("/v1/realtime/robot/openpi?model=m", "sk-a") == (404, "unknown_route")
    async with session(gateway, subprotocols=["realtime", "openai-insecure-api-key.sk-a"]) as socket:
        assert socket.subprotocol == "realtime"
        assert await rejection("/v1/realtime?model=m", "sk-a") == (429, "concurrency_limit_exceeded")
    await until(lambda: not engine.active)
    await gateway.wait_for_replicas("load", 0)
    await until(lambda: len(gateway.logged("request")) == 5)
    assert gateway.logged("message") == []
    assert "sk-a" not in repr(engine.received) + gateway.log


async def test_a_session_fails_over_on_connect_and_reports_a_later_crash(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine), checks={"health-interval": 600})
    await engine.kill()
    async with session(gateway) as first, session(gateway):
        assert second_engine.active == 2
        await second_engine.kill()
        assert json.loads(await first.recv())["error"]["code"] == "engine_failed"
        assert await close_code(first) == 1011
    await gateway.wait_for_replicas("load", 0, 0)


async def test_a_session_ends_at_its_first_message_after_its_key_is_removed(serve, engine):
    gateway = await serve(model(engine), keys={"a": "sk-a", "b": "sk-b"})
    async with session(gateway, key="sk-a") as removed, session(gateway, key="sk-b") as kept:
        async with gateway.reloading():
            gateway.write_config({"m": model(engine)}, keys={"b": "sk-b"})
        for socket in (removed, kept):
            await socket.send("more")
        assert await kept.recv() == "more"
        assert json.loads(await removed.recv())["error"]["code"] == "invalid_api_key"
        assert await close_code(removed) == 1008


async def test_a_session_is_charged_as_its_engine_counts_and_ends_with_its_budget(serve, engine):
    engine.meter(reports_usage(10, 20, final=False))
    gateway = await serve(model(engine), keys={"a": {"key": "a", "tokens-per-day": 100}}, key="a")

    async def has_used(*counts):
        return await gateway.used() == [1, *counts, 0, 0]

    async with session(gateway, key="a") as socket:
        await until(lambda: has_used(10, 0, 20))
        engine.meter(reports_usage(10, 90, final=False))
        await until(lambda: has_used(10, 0, 90))
        engine.meter(reports_usage(10, 95))
        await socket.send("more")
        assert json.loads(await socket.recv())["error"]["code"] == "budget_exceeded"
    await until(lambda: has_used(10, 0, 95))
    assert engine.received[0].headers["x-patchbay-token-limit"] == "100"


async def test_unfinished_messages_are_charged_to_their_keys_buffers(serve, engine):
    gateway = await serve(model(engine), keys={"a": "a", "b": "b"}, limits={"body-mib": 1, "buffered-mib": 2})
    unfinished = b"\x82\xff" + (2**20).to_bytes(8) + bytes(4 + 900_000)
    async with session(gateway, key="a") as first, session(gateway, key="a") as second:
        for _ in range(4):
            await first.send(bytes(900_000))
            await first.recv()
        async with session(gateway, key="a") as third:
            sockets = first, second, third
            for socket in sockets:
                socket.transport.write(unfinished)
            await until(lambda: any(socket.close_code for socket in sockets))
            assert (await gateway.post(chat("word " * 8000), key="b")).status == 200
            for socket in sockets:
                socket.transport.abort()


async def test_a_session_gets_time_to_drain(serve, engine):
    gateway = await serve(model(engine), timeouts={"drain": 2})
    async with session(gateway) as socket:
        os.kill(gateway.process.pid, signal.SIGTERM)
        assert json.loads(await socket.recv())["error"]["code"] == "shutting_down"
        assert await close_code(socket) == 1012
