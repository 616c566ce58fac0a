"""Finding the request that crashed an engine, among all that were in flight."""

import asyncio
import random

import pytest

from tests.gateway.simulation import Model, now, simulate

RESTART = 30


def restarting(replicas=1):
    return Model(replicas, restart=RESTART, wait=600)


def start_harmless(served, count, rng, *, seconds=(2, 2), after=(0, 0), name="harmless"):
    return [
        served.start(f"{name} {number}", seconds=rng.uniform(*seconds), after=rng.uniform(*after))
        for number in range(count)
    ]


async def all_succeed(requests):
    return set(await asyncio.gather(*requests)) == {"ok"}


@pytest.mark.parametrize("replicas", [1, 2, 4])
@pytest.mark.parametrize(
    ("arrives", "takes"), [(5.9, 0.1), (0, 6), (5, 1), (1, 5)], ids=["last", "first", "middle", "slow"]
)
def test_only_the_fatal_request_is_contained_after_two_crashes(monkeypatch, replicas, arrives, takes):
    async def run():
        served, rng = restarting(replicas), random.Random(replicas)
        others = start_harmless(served, 20, rng, after=(4.1, 5.8))
        new = start_harmless(served, 40, rng, after=(6, 80), name="new")
        assert await served.send("fatal", after=arrives, seconds=takes) == "request_contained"
        assert await all_succeed(others + new)
        assert await all_succeed(start_harmless(served, 20, rng))
        assert await served.send("fatal") == "request_contained"
        assert len(served.crashes) == 2
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())


@pytest.mark.parametrize("seed", range(6))
def test_among_long_requests_containment_takes_at_most_three_crashes_on_two_replicas(monkeypatch, seed):
    rng = random.Random(seed)

    async def run():
        served = restarting(rng.choice([1, 1, 3]))
        others = start_harmless(served, rng.choice([10, 60]), rng, seconds=(5, 20), after=(0, 10))
        new = start_harmless(served, 30, rng, after=(10, 200), name="new")
        takes = rng.uniform(0, 10)
        copies = [served.start("fatal", after=10 - takes, seconds=takes) for _ in range(rng.choice([1, 2]))]
        assert set(await asyncio.gather(*copies)) == {"request_contained"}
        assert await all_succeed(others + new)
        assert len(served.crashes) <= 3
        assert len(set(served.crashes)) <= 2
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())


def test_once_the_cause_is_known_the_others_run_together(monkeypatch):
    async def run():
        served = restarting()
        others = start_harmless(served, 200, random.Random(0), seconds=(20, 20))
        served.start("fatal", after=1, seconds=0.1)
        assert await all_succeed(others)
        assert now() < 2 * RESTART + 20 + 5

    simulate(monkeypatch, run())


@pytest.mark.parametrize(("replicas", "delay"), [(1, RESTART + 60), (2, 20)])
def test_a_crash_that_no_request_caused_delays_them_for_a_bounded_time(monkeypatch, replicas, delay):
    async def run():
        served = restarting(replicas)
        others = start_harmless(served, 40, random.Random(0), seconds=(40, 40))
        await asyncio.sleep(30)
        served.crash(served.pool.replicas[0])
        assert await all_succeed(others)
        assert now() < 30 + delay + 40 + 1

    simulate(monkeypatch, run())


def test_new_requests_let_the_likeliest_suspect_go_first_and_wait_no_longer(monkeypatch):
    async def run():
        served = restarting()
        served.start("long", seconds=100)
        await asyncio.sleep(50)
        served.crash(served.pool.replicas[0])
        served.start("new", key="new", after=1, seconds=100)
        await asyncio.sleep(RESTART + 1)
        assert served.running == {"a": 1}
        await asyncio.sleep(1.2)
        assert served.running == {"a": 1, "new": 1}

    simulate(monkeypatch, run())


def test_without_restarts_harmless_requests_fail_over(monkeypatch):
    async def run():
        served = Model(3)
        others = start_harmless(served, 30, random.Random(0), after=(0, 1))
        assert await served.send("fatal", after=0.5, seconds=1) == "request_contained"
        assert await all_succeed(others)
        assert len(served.crashes) == 2

    simulate(monkeypatch, run())


def test_two_fatal_requests_are_found_in_turn(monkeypatch):
    async def run():
        served = restarting()
        others = start_harmless(served, 20, random.Random(0))
        fatal = [served.start(f"fatal {number}", after=1, seconds=0.3) for number in range(2)]
        assert set(await asyncio.gather(*fatal)) == {"request_contained"}
        assert await all_succeed(others)

    simulate(monkeypatch, run())


def test_a_request_wrongly_blamed_for_a_later_requests_crash_is_cleared(monkeypatch):
    async def run():
        served = restarting()
        blamed = served.start("harmless", seconds=20)
        await asyncio.sleep(10)
        served.crash(served.pool.replicas[0])
        assert await served.send("fatal", after=RESTART + 5) == "request_contained"
        assert (await blamed, await served.send("harmless")) == ("request_contained", "ok")

    simulate(monkeypatch, run())


def test_containment_is_tracked_per_key(monkeypatch):
    async def run():
        served = restarting()
        assert await served.send("fatal") == "request_contained"
        assert await served.send("fatal", key="b") == "request_contained"
        assert len(served.crashes) == 4

    simulate(monkeypatch, run())


def test_requests_without_a_body_are_not_contained(monkeypatch):
    async def run():
        served = restarting()
        session = served.start(seconds=100)
        for _ in range(3):
            await asyncio.sleep(RESTART + 10)
            served.crash(served.pool.replicas[0])
        assert await session == "ok"

    simulate(monkeypatch, run())


@pytest.mark.parametrize("seed", range(5))
def test_disconnects_at_any_moment_leak_no_state(monkeypatch, seed):
    rng = random.Random(seed)

    async def run():
        served = Model(rng.choice([1, 3]), restart=3, wait=60, replica_concurrency=rng.choice([2, 64]))
        bodies = ["fatal", "fatal too", *map(str, range(10))]
        requests = [served.start(rng.choice(bodies), after=rng.uniform(0, 10), seconds=2) for _ in range(60)]
        for request in requests[::2]:
            asyncio.get_running_loop().call_later(rng.uniform(0, 20), request.cancel)
        await asyncio.wait(requests)
        assert all(request.cancelled() or request.result() for request in requests)
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())
