"""Requests that crash the engine that runs them."""

import asyncio
import itertools
import random
from collections import Counter

import aiohttp
import pytest

from serving.gateway.relay.poison_requests.history import MAX_RECORDS, Crash, CrashRecords
from tests.gateway.fake_engine import DONE, begin_stream, completion, disconnects, event, responds
from tests.gateway.harness import chat, model, raw_request, until

ENGINE_DEAD = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'
FATAL = chat("fatal")
# On a busy machine, the first crash could come after the default trial period.
LONG_TRIAL = {"TRIAL_SECONDS": "600"}


class CrashingEngine:
    """Makes an engine crash on a body that contains `fatal`, failing all its requests.

    With `process`, the server exits. With `core`, vLLM's engine core dies, so each request and /health fail. With
    `late`, the request is dropped first, and the server exits shortly after.
    """

    def __init__(self, engine, how, work):
        self.engine, self.how, self.work = engine, how, work
        self.dead = asyncio.Event()
        self.crashing = None
        engine.handler = self.handler

    async def handler(self, request):
        body = await request.read()
        stream = await begin_stream(request) if b'"stream": true' in body else None
        if stream:
            await stream.write(event("a"))
        if b"fatal" in body and not self.crashing:
            self.crashing = asyncio.create_task(self.crash())
        if b"fatal" in body and self.how == "late":
            return await disconnects(request)
        try:
            await asyncio.wait_for(self.dead.wait(), None if b"fatal" in body else self.work())
        except TimeoutError:
            if stream:
                await stream.write(DONE)
            return stream or completion("Hello")
        if stream:
            await stream.write(ENGINE_DEAD + DONE)
        return stream or await responds(500, b"{}")(request)

    async def crash(self):
        await asyncio.sleep(0.05)
        if self.how == "core":
            self.engine.pages["/health"] = responds(503, b"")
            self.dead.set()
        else:
            await self.engine.kill()

    async def restart(self):
        await self.crashing
        self.crashing = None
        await self.engine.start()


@pytest.fixture
def fleet(serve, new_engine):
    async def start(count=4, how="process", work=lambda: 0.01, routing="prefix", **settings):
        replicas = [CrashingEngine(await new_engine(), how, work) for _ in range(count)]
        gateway = await serve(model(*[replica.engine for replica in replicas], routing=routing), **settings)
        await gateway.wait_for_replicas("state", *["serving"] * count)
        return gateway, replicas

    return start


def crash_count(replicas):
    return sum(replica.crashing is not None for replica in replicas)


async def retry_until_contained(send):
    async def rejected():
        response = await send()
        return response if b"request_contained" in response.body and response.status == 503 else None

    return await until(rejected)


@pytest.mark.parametrize("how", ["process", "core"])
async def test_under_load_only_two_of_four_replicas_crash(fleet, how):
    rng = random.Random(1)
    gateway, replicas = await fleet(how=how, work=lambda: rng.uniform(0.2, 1))
    numbers, ended, running = itertools.count(), [], True

    async def harmless(streamed):
        while running:
            ended.append((streamed, await gateway.post(chat(f"Question {next(numbers)}", stream=streamed))))

    clients = asyncio.gather(*(harmless(number % 2 == 1) for number in range(64)))
    await until(lambda: len(ended) > 64)
    rejection = await retry_until_contained(lambda: gateway.post(FATAL))
    so_far = len(ended)
    while len(ended) < so_far + 192:
        assert (await gateway.post(FATAL)).error["code"] == "request_contained"
        await asyncio.sleep(0.05)
    running = False
    await clients

    assert crash_count(replicas) == 2
    assert sorted(await gateway.replicas("state")) == ["down", "down", "serving", "serving"]
    assert 240 < int(rejection.headers["retry-after"]) <= 300
    assert rejection.headers["x-request-id"] in [line["request_id"] for line in gateway.logged("contained")]
    assert await gateway.metric("contained_bodies_total") == len(gateway.logged("contained"))
    assert await gateway.metric("contained_requests_total") > 1
    failed = [
        (streamed, response) for streamed, response in ended if b'"error"' in response.body or response.status != 200
    ]
    kinds = Counter("stream that had begun" if response.status == 200 else "rejected" for _, response in failed)
    print(f"\n{how}: of {len(ended)} harmless requests from 64 clients, these failed: {dict(kinds)}")
    for streamed, response in failed:
        assert streamed if response.status == 200 else int(response.headers["retry-after"]) > 0
        assert response.status != 200 or b"Try again in" in response.body or ENGINE_DEAD in response.body
    assert all(response.status == 200 and b'"error"' not in response.body for _, response in ended[-64:])


@pytest.mark.parametrize(("how", "streamed"), [("process", True), ("core", True), ("late", False)])
async def test_concurrent_and_resent_copies_crash_only_two_replicas(fleet, how, streamed):
    gateway, replicas = await fleet(how=how, routing="round-robin", environment=LONG_TRIAL)
    body = chat("fatal", stream=streamed)
    await asyncio.gather(*(retry_until_contained(lambda: gateway.post(body)) for _ in range(12)))
    assert (crash_count(replicas), await gateway.metric("contained_bodies_total")) == (2, 1)
    assert (await gateway.post(chat())).status == 200
    await gateway.wait_for_replicas("load", 0, 0, 0, 0)


async def test_a_request_is_contained_even_if_its_client_disconnects_at_once(fleet):
    gateway, replicas = await fleet(how="late", routing="round-robin", environment=LONG_TRIAL)

    async def send_and_disconnect():
        async with gateway.raw(raw_request(FATAL)):
            await asyncio.sleep(0.02)
        return await gateway.metric("contained_requests_total")

    await until(send_and_disconnect)
    assert crash_count(replicas) == 2


async def test_a_form_is_identified_by_its_whole_content_and_not_its_boundary(fleet):
    gateway, replicas = await fleet()

    def upload(word):
        form = aiohttp.FormData()
        form.add_field("file", b"." * 9000 + word + b"." * 9000, filename="a.wav")
        return gateway.post(form, "/v1/audio/transcriptions")

    await retry_until_contained(lambda: upload(b"fatal"))
    assert [(await upload(word)).status for word in (b"sound", b"fatal")] == [200, 503]
    assert crash_count(replicas) == 2


async def test_success_of_a_body_with_the_same_fingerprint_does_not_clear_a_fatal_one(fleet):
    seconds = 600
    gateway, replicas = await fleet(work=lambda: seconds, routing="round-robin")
    healthy, fatal = (chat("." * 9000 + word + "." * 9000) for word in ("sound", "fatal"))
    async with gateway.raw(raw_request(healthy)):
        await until(lambda: any(replica.engine.active for replica in replicas))
        seconds = 0.01
        assert (await gateway.post(healthy)).status == 200
        assert (await gateway.post(fatal)).error["code"] == "request_contained"
    assert crash_count(replicas) == 2


async def test_suspects_are_isolated_and_only_the_one_in_the_second_crash_fails(fleet):
    seconds = 600
    gateway, replicas = await fleet(3, work=lambda: seconds)
    first, *others = replicas
    for replica in others:
        replica.engine.pages["/health"] = responds(503, b"")
    await gateway.wait_for_replicas("state", "serving", "down", "down")
    requests = [asyncio.create_task(gateway.post(chat("The same opening", seed=number))) for number in range(9)]
    await until(lambda: first.engine.active == 9)
    for replica in others:
        replica.engine.pages["/health"] = responds(200, b"")
    await gateway.wait_for_replicas("state", *["serving"] * 3)
    await first.engine.kill()
    await until(lambda: [replica.engine.active for replica in others] == [1, 1])
    await others[0].engine.kill()
    await until(lambda: others[1].engine.active == 8 and any(request.done() for request in requests))
    assert [request.result().error["code"] for request in requests if request.done()] == ["request_contained"]
    for request in requests:
        request.cancel()


async def test_crashes_accumulate_across_restarts_and_containment_backs_off(fleet):
    gateway, [replica] = await fleet(1, checks={"containment": 1})
    for expected in (0, 1, 2):
        while not replica.crashing:
            await gateway.post(FATAL)
        await gateway.wait_for_replicas("state", "down")
        await gateway.wait_for_metric(expected, "contained_bodies_total")
        await replica.restart()
        await gateway.wait_for_replicas("state", "serving")
    await until(lambda: len(gateway.logged("contained")) == 2)
    assert [line["seconds"] for line in gateway.logged("contained")] == [1, 2]


async def test_a_successful_response_clears_a_body(fleet):
    seconds = 600
    gateway, [replica] = await fleet(1, work=lambda: seconds)
    for _ in range(3):
        seconds = 600
        request = asyncio.create_task(gateway.post(chat()))
        await until(lambda: replica.engine.active)
        await replica.engine.kill()
        assert (await request).status in (502, 503)
        await gateway.wait_for_replicas("state", "down")
        await replica.engine.start()
        await gateway.wait_for_replicas("state", "serving")
        seconds = 0.01
        assert (await gateway.post(chat())).status == 200
    assert await gateway.metric("contained_bodies_total") == 0


async def test_harmless_copies_reach_every_replica(fleet):
    gateway, replicas = await fleet(work=lambda: 600, routing="round-robin")
    async with asyncio.TaskGroup() as group:
        requests = [group.create_task(gateway.post(chat())) for _ in range(16)]
        await until(lambda: sum(replica.engine.active for replica in replicas) == 16)
        assert all(replica.engine.active for replica in replicas)
        for request in requests:
            request.cancel()


def test_crash_records_are_a_bounded_lru():
    records, kept = CrashRecords(), (("m", "a", "/", 0, 0), b"kept")
    records.open(*kept).add(Crash("http://a"), 0, 300)
    for number in range(1, 2 * MAX_RECORDS):
        records.open(("m", "a", "/", number, 0), b"").add(Crash("http://a"), 0, 300)
        assert number % 1000 or records.find(*kept)
    assert len(records.fingerprints) == MAX_RECORDS
