"""The engine's store of responses stays within its limits."""

import asyncio
import os
import random

from serving.plugins.apis.store import ResponseStore, StoredResponse
from serving.plugins.metering.peers import ApiServerPeers


def stored(owner, *turns):
    return StoredResponse(owner=owner, turns=list(turns), response="{}")


async def test_memory_stays_bounded_and_a_light_owner_loses_nothing():
    rng, store, added = random.Random(1), ResponseStore(50_000, 120_000), {}
    store.add("light", stored("light", "hello"))
    for number in range(2000):
        earlier = await store.find(f"r{number - rng.randrange(1, 9)}")
        owner, turns = (earlier["owner"], earlier["turns"]) if earlier else (rng.choice("abcd"), [])
        response = stored(owner, *turns, str(number) * rng.randrange(1, 2000))
        if store.add(f"r{number}", response):
            added[f"r{number}"] = response
        added = {name: each for name, each in added.items() if name in store}
        sizes = [
            sum(
                {
                    id(turn): len(turn) for each in added.values() if each["owner"] == name for turn in each["turns"]
                }.values()
            )
            for name in "abcd"
        ]
        assert max(sizes) <= 50_000
        assert sum(sizes) <= store.size <= 120_000
    assert len(added) > 10
    assert "light" in store


async def test_the_least_recently_used_response_goes_first():
    store = ResponseStore(25_000)
    store.add("a", stored("key", "a" * 10_000))
    store.add("b", stored("key", "b" * 10_000))
    await store.find("a")
    store.add("c", stored("key", "c" * 10_000))
    assert not store.add("d", stored("key", "d" * 30_000))
    assert not store.add("a", stored("other key", "a"))
    assert [name in store for name in "abcd"] == [True, False, True, False]


def test_the_turns_of_one_conversation_count_once():
    store = ResponseStore(25_000)
    for name in "abcde":
        store.add(name, stored("key", "opening" * 2000, name))
    assert "a" in store


async def test_another_api_server_finds_a_long_response():
    stores = [ResponseStore(), ResponseStore()]
    servers = [ApiServerPeers(store, 2, os.getpid(), "responses") for store in stores]
    for server in servers:
        await server.listen()
    stores[0].add("a", long := stored("key", "a" * 2**20))
    try:
        assert [await servers[1].find(name, 0) for name in "ab"] == [long, None]
    finally:
        for server in servers:
            server.server.close()
        await asyncio.sleep(0)
