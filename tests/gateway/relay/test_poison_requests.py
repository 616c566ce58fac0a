"""A request that kills the engine that runs it."""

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
# On a busy machine, the first death could come after the trial has ended.
LONG_TRIAL = {"TRIAL_SECONDS": "600"}


class Mortal:
    """Makes an engine die on a body that holds `fatal`, and take all its requests with it.

    A `process` vanishes. When its `core` dies, vLLM fails each request and /health. A `late` one drops the request
    first, and dies a moment after.
    """

    def __init__(self, engine, how, work):
        self.engine, self.how, self.work = engine, how, work
        self.dead = asyncio.Event()
        self.killing = None
        engine.handler = self.handler

    async def behave(self, request):
        body = await request.read()
        stream = await begin_stream(request) if b'"stream": true' in body else None
        if stream:
            await stream.write(event("a"))
        if b"fatal" in body and not self.killing:
            self.killing = asyncio.create_task(self.die())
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

    async def die(self):
        await asyncio.sleep(0.05)
        if self.how == "core":
            self.engine.pages["/health"] = responds(503, b"")
            self.dead.set()
        else:
            await self.engine.kill()

    async def restart(self):
        await self.killing
        self.killing = None
        await self.engine.start()


@pytest.fixture
def fleet(serve, new_engine):
    async def start(count=4, how="process", work=lambda: 0.01, routing="prefix", **settings):
        mortals = [Mortal(await new_engine(), how, work) for _ in range(count)]
        gateway = await serve(model(*[mortal.engine for mortal in mortals], routing=routing), **settings)
        await gateway.wait_for_replicas("state", *["serving"] * count)
        return gateway, mortals

    return start


def deaths(mortals):
    return sum(mortal.killing is not None for mortal in mortals)


async def retry_until_refused(send):
    async def refused():
        answer = await send()
        return answer if b"request_contained" in answer.body and answer.status == 503 else None

    return await until(refused)


@pytest.mark.parametrize("how", ["process", "core"])
async def test_under_load_two_of_four_replicas_die_and_the_others_go_on_serving(fleet, how):
    chance = random.Random(1)
    gateway, mortals = await fleet(how=how, work=lambda: chance.uniform(0.2, 1))
    numbers, ended, running = itertools.count(), [], True

    async def innocent(streamed):
        while running:
            ended.append((streamed, await gateway.post(chat(f"Question {next(numbers)}", stream=streamed))))

    clients = asyncio.gather(*(innocent(number % 2 == 1) for number in range(64)))
    await until(lambda: len(ended) > 64)
    refusal = await retry_until_refused(lambda: gateway.post(FATAL))
    so_far = len(ended)
    while len(ended) < so_far + 192:
        assert (await gateway.post(FATAL)).error["code"] == "request_contained"
        await asyncio.sleep(0.05)
    running = False
    await clients

    assert deaths(mortals) == 2
    assert sorted(await gateway.replicas("state")) == ["down", "down", "serving", "serving"]
    assert 240 < int(refusal.headers["retry-after"]) <= 300
    assert refusal.headers["x-request-id"] in [line["request_id"] for line in gateway.logged("contained")]
    assert await gateway.metric("contained_bodies_total") == len(gateway.logged("contained"))
    assert await gateway.metric("contained_requests_total") > 1
    failed = [(streamed, answer) for streamed, answer in ended if b'"error"' in answer.body or answer.status != 200]
    kinds = Counter("stream that had begun" if answer.status == 200 else "refused" for _, answer in failed)
    print(f"\n{how}: of {len(ended)} innocent requests from 64 clients, these failed: {dict(kinds)}")
    for streamed, answer in failed:
        assert streamed if answer.status == 200 else int(answer.headers["retry-after"]) > 0
        assert answer.status != 200 or b"Try again in" in answer.body or ENGINE_DEAD in answer.body
    assert all(answer.status == 200 and b'"error"' not in answer.body for _, answer in ended[-64:])


@pytest.mark.parametrize(("how", "streamed"), [("process", True), ("core", True), ("late", False)])
async def test_copies_sent_at_once_and_sent_again_kill_two(fleet, how, streamed):
    gateway, mortals = await fleet(how=how, routing="round-robin", environment=LONG_TRIAL)
    body = chat("fatal", stream=streamed)
    await asyncio.gather(*(retry_until_refused(lambda: gateway.post(body)) for _ in range(12)))
    assert (deaths(mortals), await gateway.metric("contained_bodies_total")) == (2, 1)
    assert (await gateway.post(chat())).status == 200
    await gateway.wait_for_replicas("load", 0, 0, 0, 0)


async def test_a_client_that_leaves_at_once_is_contained_too(fleet):
    gateway, mortals = await fleet(how="late", routing="round-robin", environment=LONG_TRIAL)

    async def sent_and_left():
        async with gateway.raw(raw_request(FATAL)):
            await asyncio.sleep(0.02)
        return await gateway.metric("contained_requests_total")

    await until(sent_and_left)
    assert deaths(mortals) == 2


async def test_a_form_is_the_same_under_a_new_boundary_and_another_middle_is_another_body(fleet):
    gateway, mortals = await fleet()

    def upload(word):
        form = aiohttp.FormData()
        form.add_field("file", b"." * 9000 + word + b"." * 9000, filename="a.wav")
        return gateway.post(form, "/v1/audio/transcriptions")

    await retry_until_refused(lambda: upload(b"fatal"))
    assert [(await upload(word)).status for word in (b"sound", b"fatal")] == [200, 503]
    assert deaths(mortals) == 2


async def test_an_answer_to_a_body_with_the_same_ends_does_not_excuse_a_fatal_one(fleet):
    seconds = 600
    gateway, mortals = await fleet(work=lambda: seconds, routing="round-robin")
    sound, fatal = (chat("." * 9000 + word + "." * 9000) for word in ("sound", "fatal"))
    async with gateway.raw(raw_request(sound)):
        await until(lambda: any(mortal.engine.active for mortal in mortals))
        seconds = 0.01
        assert (await gateway.post(sound)).status == 200
        assert (await gateway.post(fatal)).error["code"] == "request_contained"
    assert deaths(mortals) == 2


async def test_suspects_run_apart_and_only_the_one_beside_the_second_crash_fails(fleet):
    seconds = 600
    gateway, mortals = await fleet(3, work=lambda: seconds)
    first, *others = mortals
    for mortal in others:
        mortal.engine.pages["/health"] = responds(503, b"")
    await gateway.wait_for_replicas("state", "serving", "down", "down")
    requests = [asyncio.create_task(gateway.post(chat("The same opening", seed=number))) for number in range(9)]
    await until(lambda: first.engine.active == 9)
    for mortal in others:
        mortal.engine.pages["/health"] = responds(200, b"")
    await gateway.wait_for_replicas("state", *["serving"] * 3)
    await first.engine.kill()
    await until(lambda: [mortal.engine.active for mortal in others] == [1, 1])
    await others[0].engine.kill()
    await until(lambda: others[1].engine.active == 8 and any(request.done() for request in requests))
    assert [request.result().error["code"] for request in requests if request.done()] == ["request_contained"]
    for request in requests:
        request.cancel()


async def test_deaths_add_up_across_restarts_and_each_refusal_is_longer(fleet):
    gateway, [mortal] = await fleet(1, checks={"containment": 1})
    for expected in (0, 1, 2):
        while not mortal.killing:
            await gateway.post(FATAL)
        await gateway.wait_for_replicas("state", "down")
        await gateway.wait_for_metric(expected, "contained_bodies_total")
        await mortal.restart()
        await gateway.wait_for_replicas("state", "serving")
    await until(lambda: len(gateway.logged("contained")) == 2)
    assert [line["seconds"] for line in gateway.logged("contained")] == [1, 2]


async def test_an_answer_clears_a_body(fleet):
    seconds = 600
    gateway, [mortal] = await fleet(1, work=lambda: seconds)
    for _ in range(3):
        seconds = 600
        request = asyncio.create_task(gateway.post(chat()))
        await until(lambda: mortal.engine.active)
        await mortal.engine.kill()
        assert (await request).status in (502, 503)
        await gateway.wait_for_replicas("state", "down")
        await mortal.engine.start()
        await gateway.wait_for_replicas("state", "serving")
        seconds = 0.01
        assert (await gateway.post(chat())).status == 200
    assert await gateway.metric("contained_bodies_total") == 0


async def test_harmless_copies_reach_every_replica(fleet):
    gateway, mortals = await fleet(work=lambda: 600, routing="round-robin")
    async with asyncio.TaskGroup() as group:
        requests = [group.create_task(gateway.post(chat())) for _ in range(16)]
        await until(lambda: sum(mortal.engine.active for mortal in mortals) == 16)
        assert all(mortal.engine.active for mortal in mortals)
        for request in requests:
            request.cancel()


def test_the_records_are_bounded_and_keep_a_body_that_comes_back():
    records, kept = CrashRecords(), (("m", "a", "/", 0, 0), b"kept")
    records.open(*kept).add(Crash("http://a"), 0, 300)
    for number in range(1, 2 * MAX_RECORDS):
        records.open(("m", "a", "/", number, 0), b"").add(Crash("http://a"), 0, 300)
        assert number % 1000 or records.find(*kept)
    assert len(records.fingerprints) == MAX_RECORDS
