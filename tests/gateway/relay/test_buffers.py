"""No key can take all the memory for bodies, or all the time for parsing them."""

import asyncio
import contextlib
import random

import pytest

from serving.gateway.accounts.callers import Caller
from serving.gateway.api.errors import ApiError
from serving.gateway.api.json_body import MIB
from serving.gateway.config.schema import Limits
from serving.gateway.relay import buffers as buffers_module
from serving.gateway.relay.buffers import BufferBudget, ParsePacer
from tests.gateway.fake_engine import hangs
from tests.gateway.harness import chat, model, raw_request, until


def key(name):
    caller = Caller(name)
    caller.cache_scope = name.encode()
    return caller


def limits(body, buffered):
    return Limits.model_validate({"body-mib": body, "buffered-mib": buffered})


def fill(buffers, caller, sizes, within):
    held = 0
    for size in sizes:
        with contextlib.suppress(ApiError):
            buffers.charge(caller, size, within)
            held += size
    return held


@pytest.mark.parametrize("seed", range(20))
def test_heavy_keys_leave_room_for_a_light_one(seed):
    rng, buffers = random.Random(seed), BufferBudget()
    total = rng.choice([64, 128, 1024])
    within, heavy = limits(64, total), [key(name) for name in "abc"]
    # Ever smaller bodies take whatever the large ones left.
    sizes = [size for power in range(26, 9, -1) for size in [rng.randint(2 ** (power - 1), 2**power)] * 30]
    held = [fill(buffers, caller, sizes, within) for caller in heavy]
    assert total * MIB * 0.87 <= sum(held) == buffers.used <= total * MIB * 17 / 16
    buffers.charge(key("light"), total * MIB // 1024, within)
    for caller, size in zip(heavy, held, strict=True):
        buffers.release(caller, size)
    assert buffers.used == total * MIB // 1024


def test_a_reserve_is_kept_for_other_keys_unless_the_gateway_has_no_keys():
    within, buffers = limits(64, 1024), BufferBudget()
    assert fill(BufferBudget(), Caller("anonymous"), [MIB] * 2000, within) == 1024 * MIB
    assert fill(buffers, key("heavy"), [MIB] * 2000, within) == 896 * MIB
    buffers.charge(key("other"), 64 * MIB, within)


async def test_one_body_can_take_the_whole_buffer_and_small_ones_still_pass(serve, engine):
    gateway = await serve(model(engine), keys={"a": "a", "b": "b"}, limits={"body-mib": 1, "buffered-mib": 1})
    normal, engine.handler = engine.handler, hangs
    async with gateway.raw(signed(raw_request(chat("x" * (MIB - 100))), b"a")):
        await until(lambda: engine.active)
        engine.handler = normal
        assert (await gateway.post(chat("x" * 40_000), key="a")).error["code"] == "overloaded"
        assert (await gateway.post(chat("x" * 40_000), key="b")).status == 200


def signed(request, secret):
    return request.replace(b"host: x", b"host: x\r\nx-api-key: %b" % secret, 1)


async def test_partial_uploads_are_charged_only_for_received_bytes_and_block_no_other_key(serve, engine):
    keys = {name: name for name in "abc"}
    gateway = await serve(model(engine), keys=keys, limits={"body-mib": 1, "buffered-mib": 8})
    async with contextlib.AsyncExitStack() as stack:

        async def begin(secret, size):
            return await stack.enter_async_context(gateway.raw(signed(raw_request(b" " * size, MIB), secret)))

        for _ in range(20):
            await begin(b"a", 1)
        assert (await gateway.post(chat("x" * 900_000), key="a")).status == 200
        for _ in range(12):
            await begin(b"b", MIB - 1)
        await gateway.wait_for_metric(1, "requests_total", status="503")
        assert (await gateway.post(chat("x" * 500_000), key="c")).status == 200


async def test_slow_parses_get_half_of_the_time_and_delay_only_their_own_keys_large_bodies(monkeypatch):
    now = 100.0

    async def sleep(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(buffers_module, "monotonic", lambda: now)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    pacer, light = ParsePacer(), key("light")
    for name in "abc" * 10:
        await pacer.wait(key(name), 64 * MIB)
        now += 0.5
        pacer.record(key(name), 64 * MIB, 0.5)
        before = now
        await pacer.wait(key(name), 1000)
        await pacer.wait(light, MIB)
        pacer.record(light, MIB, 0.0001)
        assert now == before
    assert now - 100 == pytest.approx(2 * 30 * 0.5, rel=0.15)
