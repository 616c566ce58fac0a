"""Fair queueing between keys when a model is saturated."""

import asyncio
import heapq
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from serving.gateway.api.usage import Usage
from serving.gateway.fleet import fair_share
from tests.gateway.fake_engine import waits_for
from tests.gateway.harness import chat, model, until


def key(name, tokens=500, weight=1, batch=False, since=0):
    return SimpleNamespace(name=name, tokens=tokens, weight=weight, batch=batch, since=since)


def tokens_served(monkeypatch, *keys, seconds=1200, counted_from=600):
    """An engine that runs 1,000 tokens a second by priority, for keys that each keep 20 requests waiting."""
    clock, waiting, arrivals, served = [0.0], [], itertools.count(), Counter()
    monkeypatch.setattr(fair_share, "time", lambda: 1.8e9 + clock[0])
    monkeypatch.setattr(fair_share, "monotonic", lambda: clock[0])
    scheduler, absent = fair_share.FairShare(), list(keys)

    def send(sender):
        claim = scheduler.claim(sender, 10)
        assert 0 <= claim.priority < 2**31
        heapq.heappush(waiting, (claim.priority, next(arrivals), sender, claim))

    while clock[0] < seconds:
        for sender in [each for each in absent if each.since <= clock[0]]:
            absent.remove(sender)
            for _ in range(20):
                send(sender)
        *_, sender, claim = heapq.heappop(waiting)
        clock[0] += sender.tokens / 1000
        claim.settle(Usage(10, sender.tokens, 0), answered=True)
        served[sender.name] += sender.tokens * (clock[0] > counted_from)
        send(sender)
    return served


@pytest.mark.parametrize(
    ("other", "share"),
    [(key("b"), 1 / 2), (key("b", weight=3), 3 / 4), (key("b", tokens=100), 1 / 2), (key("b", batch=True), 0)],
)
def test_keys_get_tokens_by_their_weights(monkeypatch, other, share):
    served = tokens_served(monkeypatch, key("a"), other)
    assert served["b"] / served.total() == pytest.approx(share, abs=0.06)


def test_idleness_earns_no_credit(monkeypatch):
    served = tokens_served(monkeypatch, key("a"), key("b", since=600), seconds=660)
    assert served["b"] / served.total() == pytest.approx(0.5, abs=0.12)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, epoch=1.8e9)
    monkeypatch.setattr(fair_share, "time", lambda: clock.epoch + clock.seconds)
    monkeypatch.setattr(fair_share, "monotonic", lambda: clock.seconds)
    return clock


def test_many_sequences_rank_as_the_last_of_them_would_alone(clock):
    apart, together = fair_share.FairShare(), fair_share.FairShare()
    last = [apart.claim(key("a"), 30) for _ in range(200)][-1]
    assert together.claim(key("a"), 30 * 200, 200).priority == pytest.approx(last.priority, abs=5)
    assert together.claim(key("b"), 30).priority < last.priority - 1000


@pytest.mark.parametrize("usage", [None, Usage(0, 0, 0), Usage(100, 0, 0)])
def test_an_abandoned_request_costs_its_prompt_once_it_has_started(clock, usage):
    scheduler = fair_share.FairShare()
    for name, started in (("a", True), ("b", False)):
        claim = scheduler.claim(key(name), 50_000)
        claim.started = started
        claim.settle(usage, answered=False)
    scheduler.claim(key("c"), 50_000).settle(Usage(50_000, 0, 0), answered=True)
    a, b, c = (scheduler.claim(key(name), 1).priority for name in "abc")
    assert b < a == c


def test_queued_work_does_not_raise_other_keys_levels(clock):
    scheduler = fair_share.FairShare()
    large = scheduler.claim(key("a"), 2000, 200)
    scheduler.claim(key("a"), 10**9, 10**9)
    scheduler.claim(key("a"), 10).settle(Usage(10, 10, 0), answered=True)
    assert scheduler.claim(key("b"), 10).priority < large.priority


@pytest.mark.parametrize("step", [-1.8e9, -13 * 3600, 13 * 3600, 1e10])
def test_a_clock_step_keeps_the_order_and_gateways_agree_again(clock, step):
    idle, busy = fair_share.FairShare(), fair_share.FairShare()
    backlog = [busy.claim(key("heavy"), 1000) for _ in range(20)][-1].priority
    clock.epoch += step
    clock.seconds += 1
    assert busy.claim(key("light"), 10).priority < backlog < busy.claim(key("heavy"), 10).priority
    assert idle.claim(key("new"), 10).priority == fair_share.FairShare().claim(key("new"), 10).priority
    clock.seconds += 601
    assert busy.claim(key("new"), 10).priority == fair_share.FairShare().claim(key("new"), 10).priority


def test_no_request_size_or_clock_step_overflows_the_priority(clock):
    rng, scheduler, claims = random.Random(1), fair_share.FairShare(), []
    sizes = [0, 1, 1000, 2**63, 10**400]
    for _ in range(3000):
        clock.epoch += rng.choice([0, 0, -1e9, 1e9])
        clock.seconds += rng.choice([0, 0, 0, 1, 1e5])
        sender = key(rng.choice("ab"), weight=rng.choice([0.001, 1, 1000]), batch=rng.random() < 0.5)
        claims.append(claim := scheduler.claim(sender, rng.choice([-1, *sizes]), rng.choice([-1, *sizes])))
        assert 2**30 * sender.batch <= claim.priority < 2**30 * (sender.batch + 1)
        if rng.random() < 0.9:
            usage = Usage(*rng.choices(sizes, k=3))
            claims.pop(rng.randrange(len(claims))).settle(usage, answered=rng.random() < 0.5)


KEYS = {"heavy": "heavy", "light": "light", "batch": {"key": "batch", "batch": True}}


async def test_a_full_queue_makes_room_for_a_light_key_and_batch_goes_last(serve, engine):
    gateway = await serve(model(engine, replica_concurrency=1, queue=4), keys=KEYS, timeouts={"queue": 60})
    engine.handler, requests = waits_for(release := asyncio.Event()), []
    for queued, name in enumerate(["heavy", "batch", "batch", "heavy", "heavy"]):
        requests.append(asyncio.create_task(gateway.post(chat(name), key=name)))
        await until(lambda: engine.active)
        await gateway.wait_for_metric(queued, "queued_requests")
    light = asyncio.create_task(gateway.post(chat("light"), key="light"))
    assert (await requests.pop(2)).error["code"] == "overloaded"
    release.set()
    assert {response.status for response in await asyncio.gather(light, *requests)} == {200}
    order = [next(name for name in KEYS if name.encode() in each.body) for each in engine.received]
    assert order == ["heavy", "light", "heavy", "heavy", "batch"]


async def test_the_engine_gets_the_gateways_priority_and_an_idle_one_serves_batch(serve, engine):
    gateway = await serve(model(engine), keys=KEYS)
    engine.handler = waits_for(release := asyncio.Event())
    own_priority, requests = {"headers": {"x-vllm-priority": "-9"}}, []
    for name in ["batch", "heavy", "heavy", "light"]:
        requests.append(asyncio.create_task(gateway.post(chat(priority=-9), key=name, **own_priority)))
        await until(lambda: engine.active == len(requests))
    release.set()
    await asyncio.gather(*requests)
    batch, first, second, light = (int(each.headers["x-vllm-priority"]) for each in engine.received)
    assert 0 <= first <= light < second < batch
