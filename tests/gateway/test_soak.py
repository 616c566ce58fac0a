"""2,000 concurrent streams under faults. PATCHBAY_SOAK_SECONDS sets how long; `make soak-gateway` runs five minutes."""

import asyncio
import json
import os
import random
import resource
import statistics
import time
from collections import Counter

import psutil
import pytest

from tests.gateway.fake_engine import DONE, begin_stream, disconnects, event, hangs, reports_usage
from tests.gateway.harness import PARIS, chat, model, until

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("PATCHBAY_SOAK_SECONDS", "60"))
STREAMS, EVENTS, EVENT_SECONDS, STALL_SECONDS = 2000, 8, 2, 15
FAULTS = {None: 88, "reset": 4, "stall": 4, "cut event": 4}
RESTARTS, REQUESTS = 5, 1000


def events_of(tag):
    return [event(f"{tag} é {number}") for number in range(EVENTS)]


def unreliable(injected, faults=FAULTS, pause=EVENT_SECONDS):
    rng = random.Random(1)

    async def handler(request):
        events = events_of(json.loads(await request.read())["messages"][0]["content"])
        [fault] = rng.choices(list(faults), list(faults.values()))
        response = await begin_stream(request)
        for piece in events[: rng.randrange(EVENTS)] if fault else events:
            await response.write(piece)
            await asyncio.sleep(pause * rng.uniform(0.5, 1.5))
        if fault is None:
            await response.write(DONE)
            return response
        injected[fault] += 1
        if fault == "cut event":
            await response.write(events[0][: rng.randrange(1, len(events[0]))])
        return await (hangs if fault == "stall" else disconnects)(request)

    return handler


def ending_of(tag, response):
    """Classify a stream's ending. It must have its own events in order, then [DONE] or one error."""
    # A request that was in flight during two restarts looks like a poison request.
    if response.status == 503 and json.loads(response.body)["error"]["code"] == "request_contained":
        return "contained"
    if response.status != 200:
        assert response.status in (502, 504), response.body
        return "HTTP error after three failed replicas"
    *events, last, rest = (piece + b"\n\n" for piece in response.body.split(b"\n\n"))
    assert (events, rest) == (events_of(tag)[: len(events)], b"\n\n")
    if last == DONE:
        assert len(events) == EVENTS
        return "whole"
    assert response.last_event["error"]["code"] in ("engine_failed", "engine_timeout", "request_contained")
    return "error event"


async def test_every_stream_ends_cleanly_and_frees_its_slot(serve, new_engine):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    engines = [await new_engine() for _ in range(4)]
    injected, endings, samples = Counter(), Counter(), []
    handler = unreliable(injected)
    for engine in engines:
        engine.handler, engine.recording = handler, False
    gateway = await serve(
        model(*engines, known_answers=PARIS, replica_concurrency=STREAMS),
        keys={"soak": {"key": "sk-soak", "concurrency": STREAMS + 100}},
        key="sk-soak",
        timeouts={"stream-stall": STALL_SECONDS, "connect": 30},
        checks={"health-interval": 1, "health-timeout": 30},
    )
    process = psutil.Process(gateway.process.pid)
    descriptors, end = process.num_fds(), time.monotonic() + SECONDS

    async def client(number):
        await asyncio.sleep(number / STREAMS * EVENTS * EVENT_SECONDS)
        while time.monotonic() < end:
            tag = f"{number}-{time.monotonic_ns()}"
            endings[ending_of(tag, await gateway.post(chat(tag, stream=True)))] += 1

    async def restart_engines():
        for number in range(RESTARTS):
            await asyncio.sleep(SECONDS / (RESTARTS + 2))
            await engines[number % len(engines)].kill()
            await asyncio.sleep(1)
            await engines[number % len(engines)].start()
            injected["restart"] += 1

    async def watch():
        while time.monotonic() < end:
            samples.append((gateway.resident_mb, sum(await gateway.replicas("load"))))
            await asyncio.sleep(1)

    await asyncio.gather(restart_engines(), watch(), *map(client, range(STREAMS)))

    memory, loads = zip(*samples, strict=True)
    third = len(memory) // 3
    middle, last = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(
        f"\n{SECONDS:g} s, median load {statistics.median(loads):g}, endings {dict(endings)}, faults {dict(injected)}"
    )
    print(f"Resident MB: {middle:.1f} in the middle third, {last:.1f} in the last, {max(memory):.1f} at most")
    assert max(loads) >= 0.95 * STREAMS
    assert injected.keys() == {"reset", "stall", "cut event", "restart"}
    assert endings["whole"] > endings["error event"] > 0
    assert endings["contained"] < 0.01 * endings.total()
    await gateway.wait_for_replicas("load", 0, 0, 0, 0)
    await gateway.wait_for_replicas("state", *["serving"] * 4)
    await until(lambda: not any(engine.active for engine in engines))
    assert await gateway.metric("requests_total", route="/v1/chat/completions") == endings.total()
    await gateway.session.close()
    await until(lambda: process.num_fds() <= descriptors + 20)


async def test_a_request_leaves_nothing_in_memory_however_it_ends(serve, engine, second_engine):
    second_engine.meter(reports_usage(5, 5))
    engine.handler = second_engine.handler = unreliable(Counter(), {None: 8, "reset": 1, "cut event": 1}, pause=0)
    engine.recording = second_engine.recording = False
    gateway = await serve(model(engine, second_engine), keys={"a": {"key": "a", "tokens-per-day": 10**9}}, key="a")

    async def client(tag):
        for number in range(REQUESTS // 4):
            async with gateway.open(chat(f"{tag} {number}", stream=True)) as response:
                await (response.read() if number % 4 else response.content.readline())
                response.close()

    async def memory_is_freed():
        return await gateway.allocated_blocks() < before + REQUESTS // 2

    # The first round fills bounded caches, such as the recent latencies.
    await asyncio.gather(*map(client, "abcd"))
    await asyncio.sleep(1)
    before = await gateway.allocated_blocks()
    await asyncio.gather(*map(client, "efgh"))
    await until(memory_is_freed, pause=0.5)
