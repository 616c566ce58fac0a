"""Finding the request that crashed an engine, among those that ran beside it."""

import asyncio
import random

import pytest

from tests.gateway.simulation import Model, now, simulate

RESTART = 30


def restarting(replicas=1):
    return Model(replicas, restart=RESTART, wait=600)


def innocents(served, count, chance, *, seconds=(2, 2), after=(0, 0), name="innocent"):
    return [
        served.start(f"{name} {number}", seconds=chance.uniform(*seconds), after=chance.uniform(*after))
        for number in range(count)
    ]


async def all_answered(requests):
    return set(await asyncio.gather(*requests)) == {"ok"}


@pytest.mark.parametrize("replicas", [1, 2, 4])
@pytest.mark.parametrize(
    ("arrives", "takes"), [(5.9, 0.1), (0, 6), (5, 1), (1, 5)], ids=["last", "first", "middle", "slow"]
)
def test_only_the_fatal_request_is_contained_after_two_crashes(monkeypatch, replicas, arrives, takes):
    async def run():
        served, chance = restarting(replicas), random.Random(replicas)
        others = innocents(served, 20, chance, after=(4.1, 5.8))
        new = innocents(served, 40, chance, after=(6, 80), name="new")
        assert await served.send("fatal", after=arrives, seconds=takes) == "request_contained"
        assert await all_answered(others + new)
        assert await all_answered(innocents(served, 20, chance))
        assert await served.send("fatal") == "request_contained"
        assert len(served.crashes) == 2
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())


@pytest.mark.parametrize("seed", range(6))
def test_among_many_long_requests_it_takes_a_third_crash_at_most_and_never_a_third_replica(monkeypatch, seed):
    chance = random.Random(seed)

    async def run():
        served = restarting(chance.choice([1, 1, 3]))
        others = innocents(served, chance.choice([10, 60]), chance, seconds=(5, 20), after=(0, 10))
        new = innocents(served, 30, chance, after=(10, 200), name="new")
        takes = chance.uniform(0, 10)
        copies = [served.start("fatal", after=10 - takes, seconds=takes) for _ in range(chance.choice([1, 2]))]
        assert set(await asyncio.gather(*copies)) == {"request_contained"}
        assert await all_answered(others + new)
        assert len(served.crashes) <= 3
        assert len(set(served.crashes)) <= 2
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())


def test_once_the_cause_is_known_the_others_run_together(monkeypatch):
    async def run():
        served = restarting()
        others = innocents(served, 200, random.Random(0), seconds=(20, 20))
        served.start("fatal", after=1, seconds=0.1)
        assert await all_answered(others)
        assert now() < 2 * RESTART + 20 + 5

    simulate(monkeypatch, run())


@pytest.mark.parametrize(("replicas", "delay"), [(1, RESTART + 60), (2, 20)])
def test_a_crash_that_no_request_caused_delays_them_for_a_bounded_time(monkeypatch, replicas, delay):
    async def run():
        served = restarting(replicas)
        others = innocents(served, 40, random.Random(0), seconds=(40, 40))
        await asyncio.sleep(30)
        served.crash(served.pool.replicas[0])
        assert await all_answered(others)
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


def test_with_no_restart_the_other_replicas_answer_the_innocent(monkeypatch):
    async def run():
        served = Model(3)
        others = innocents(served, 30, random.Random(0), after=(0, 1))
        assert await served.send("fatal", after=0.5, seconds=1) == "request_contained"
        assert await all_answered(others)
        assert len(served.crashes) == 2

    simulate(monkeypatch, run())


def test_two_fatal_requests_are_found_in_turn(monkeypatch):
    async def run():
        served = restarting()
        others = innocents(served, 20, random.Random(0))
        fatal = [served.start(f"fatal {number}", after=1, seconds=0.3) for number in range(2)]
        assert set(await asyncio.gather(*fatal)) == {"request_contained"}
        assert await all_answered(others)

    simulate(monkeypatch, run())


def test_a_suspect_that_was_blamed_for_a_newcomers_crash_is_cleared(monkeypatch):
    async def run():
        served = restarting()
        blamed = served.start("innocent", seconds=20)
        await asyncio.sleep(10)
        served.crash(served.pool.replicas[0])
        assert await served.send("fatal", after=RESTART + 5) == "request_contained"
        assert (await blamed, await served.send("innocent")) == ("request_contained", "ok")

    simulate(monkeypatch, run())


def test_a_contained_body_says_nothing_to_another_key(monkeypatch):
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
def test_clients_that_leave_at_any_moment_leave_nothing_held(monkeypatch, seed):
    chance = random.Random(seed)

    async def run():
        served = Model(chance.choice([1, 3]), restart=3, wait=60, replica_concurrency=chance.choice([2, 64]))
        bodies = ["fatal", "fatal too", *map(str, range(10))]
        requests = [served.start(chance.choice(bodies), after=chance.uniform(0, 10), seconds=2) for _ in range(60)]
        for request in requests[::2]:
            asyncio.get_running_loop().call_later(chance.uniform(0, 20), request.cancel)
        await asyncio.wait(requests)
        assert all(request.cancelled() or request.result() for request in requests)
        await served.assert_nothing_is_held()

    simulate(monkeypatch, run())
