"""No key takes all the slots on the replicas, or the whole queue."""

import asyncio
import random
from collections import Counter

import pytest

from tests.gateway.fake_engine import hangs, says
from tests.gateway.harness import chat, model, until
from tests.gateway.simulation import Model, simulate

HOUR = 3600


@pytest.mark.parametrize(
    ("replicas", "limit", "alone", "beside_others"),
    [(1, 1, 1, 1), (1, 2, 2, 1), (1, 4, 4, 3), (4, 1, 4, 3), (4, 4, 16, 15), (1, 512, 512, 456), (2, 64, 128, 114)],
)
def test_the_number_of_slots_one_key_can_take(monkeypatch, replicas, limit, alone, beside_others):
    async def taken(shared):
        served = Model(replicas, shared=shared, replica_concurrency=limit)
        for _ in range(replicas * limit + 5):
            served.start(seconds=HOUR)
        await asyncio.sleep(1)
        return served.running["a"]

    assert [simulate(monkeypatch, taken(shared)) for shared in (False, True)] == [alone, beside_others]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_one_key_sends_another_is_served_at_once(monkeypatch, seed):
    rng = random.Random(seed)

    async def run():
        replicas, limit = rng.choice([(1, 2), (1, 4), (2, 1), (3, 4), (1, 64), (3, 20)])
        served, batch = Model(replicas, replica_concurrency=limit, queue=rng.choice([0, 8])), rng.random() < 0.5
        sizes = rng.choice([[1], [1, 1, 3, 7], [1, 200, 10**400]])
        heavy = [
            served.start(
                key="heavy",
                batch=batch,
                sequences=rng.choice(sizes),
                seconds=rng.choice([0.5, 3, HOUR]),
                after=rng.uniform(0, 10),
            )
            for _ in range(150)
        ]
        for _ in range(20):
            light = served.start(key="light", seconds=0.5, sequences=rng.choice([1, 200]))
            await asyncio.sleep(0.51)
            assert light.result() == "ok"
            rng.choice(heavy).cancel()
        for request in heavy:
            request.cancel()
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())


def test_each_replica_keeps_slots_free_for_requests_pinned_to_it(monkeypatch):
    async def run():
        served = Model(3, replica_concurrency=32)
        first = served.pool.replicas[0]
        for _ in range(40):
            served.start(key="heavy", seconds=HOUR, only=first)
        assert await served.send(key="light", only=first, after=1) == "ok"
        assert await served.send(key="heavy") == "ok"

    simulate(monkeypatch, run())


def test_batch_requests_do_not_take_the_slots_held_back_from_a_waiting_key(monkeypatch):
    async def run():
        served = Model(replica_concurrency=4)
        heavy = [served.start(key="heavy", seconds=HOUR) for _ in range(4)]
        served.start(key="batch", batch=True, seconds=HOUR, after=1)
        await asyncio.sleep(2)
        assert served.running == {"heavy": 3}
        heavy[-1].cancel()
        await asyncio.sleep(0.1)
        assert served.running == {"heavy": 3, "batch": 1}

    simulate(monkeypatch, run())


def test_sequences_count_as_load_and_against_the_limit(monkeypatch):
    async def run():
        served = Model(2, shared=False, replica_concurrency=8)
        for sequences in (8, 4, 4, 1):
            served.start(sequences=sequences)
        await asyncio.sleep(0.5)
        assert ([replica.load for replica in served.pool.replicas], served.pool.queued) == ([8, 8], 1)

    simulate(monkeypatch, run())


def test_a_full_queue_rejects_the_key_that_has_most_in_it_whatever_its_rank(monkeypatch):
    async def run():
        served = Model(replica_concurrency=1, queue=8)
        served.start(key="earlier", sequences=5000, seconds=2)
        flood = [served.start(key="flood", seconds=0.1, after=0.1) for _ in range(50)]
        assert await served.send(key="earlier", after=1) == "ok"
        assert Counter(await asyncio.gather(*flood)) == {"ok": 7, "overloaded": 43}

    simulate(monkeypatch, run())


@pytest.mark.parametrize("keys", [1, 1000])
def test_a_long_queue_is_not_searched_for_each_request(monkeypatch, keys):
    async def run():
        served, attempts = Model(replica_concurrency=4, queue=1000), []
        try_acquire = served.pool.try_acquire
        served.pool.try_acquire = lambda constraints: attempts.append(1) or try_acquire(constraints)
        requests = [served.start(key=f"{number % keys}", seconds=0.01) for number in range(1000)]
        assert set(await asyncio.gather(*requests)) == {"ok"}
        assert len(attempts) < 5 * len(requests)

    simulate(monkeypatch, run())


async def test_websockets_leave_slots_free_once_another_key_may_use_the_model(serve, engine, cleanup):
    models = {"m": model(engine, replica_concurrency=4, queue=0), "other": model(engine)}
    keys = {"a": "sk-a", "b": {"key": "sk-b", "models": "other"}}
    gateway = await serve(models=models, keys=keys, key="sk-a")
    engine.handler = hangs
    for _ in range(3):
        opening = gateway.session.ws_connect("/v1/realtime?model=m", headers={"authorization": "Bearer sk-a"})
        await cleanup.enter_async_context(await opening)
    fourth = asyncio.create_task(gateway.post(chat()))
    await until(lambda: engine.active == 4)
    fourth.cancel()
    await gateway.wait_for_replicas("load", 3, 0)
    async with gateway.reloading():
        gateway.write_config(models, keys=keys | {"b": "sk-b"})
    engine.handler = says("Hello")
    assert (await gateway.post(chat())).error["code"] == "overloaded"
    assert (await gateway.post(chat(), key="sk-b")).status == 200
