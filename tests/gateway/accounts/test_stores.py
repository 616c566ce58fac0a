"""The ledger across shutdowns and outages, in SQLite and in a real Valkey."""

import asyncio
import contextlib
import signal
import sqlite3

import psutil
import pytest

from serving.gateway.accounts.accounting import open_store
from serving.gateway.accounts.store import ALL_KEYS, Batch
from tests.gateway.fake_engine import event, streams
from tests.gateway.harness import chat, model, until
from tests.gateway.real_valkey import PASSWORD

pytestmark = pytest.mark.slow

LIMITED = {"keys": {"a": {"key": "sk-a", "admin": True, "tokens-per-day": 10**9}}, "key": "sk-a"}


def expected_counts(requests):
    return [requests * count for count in (1, 11, 5, 7, 0, 0)]


async def wait_until_synced(gateway):
    async def nothing_waits():
        return await gateway.metric("store_up") and not await gateway.metric("unsent_requests")

    await until(nothing_waits)


async def wait_for_store_error(gateway):
    async def problem():
        return (await gateway.get("/status")).json["store_error"]

    return await until(problem)


async def test_a_batch_that_is_sent_again_counts_once(store_location):
    store, name = open_store(store_location), 'é "\\/: 日本'
    first, second = (Batch("w", number, [("2027-01-15T09", name, name, [1, 10**12, 3, 4, 0, 0])]) for number in (1, 2))
    for batches in ([first], [first], [first, second], [second]):
        await store.sync("w", batches, [], "2027-01-15")
    twice = [2, 2 * 10**12, 6, 8, 0, 0]
    assert await store.read(["2027-01", "2027-02"], None) == [("2027-01", name, name, twice)]
    assert await store.read(["2027-01-15"], [ALL_KEYS]) == [("2027-01-15", ALL_KEYS, name, twice)]
    await store.close()


async def test_a_graceful_shutdown_loses_no_count_and_stores_no_text(serve, engine, store_location, tmp_path):
    gateway = await serve(model(engine), store=str(store_location), timeouts={"drain": 0.05}, **LIMITED)
    for _ in range(5):
        await gateway.post(chat("A secret question"))
    engine.handler = streams(event("A secret answer"), then="hang")
    async with gateway.open(chat(stream=True)) as response:
        gateway.process.terminate()
        assert b"shutting_down" in await response.read()
    await gateway.restart()
    requests, _, cached, output, estimated, _ = await gateway.used()
    assert (requests, cached, estimated) == (6, 25, 1)
    assert output > 5 * 7
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


async def test_a_kill_loses_at_most_the_last_two_seconds(serve, engine, store_location):
    gateway = await serve(model(engine), store=str(store_location))
    async with gateway.under_load() as statuses:
        await asyncio.sleep(1)
    await asyncio.sleep(2)
    await gateway.restart(signal.SIGKILL)
    assert await gateway.used() == expected_counts(len(statuses))


async def test_a_full_disk_fails_no_request_and_loses_no_count(serve, engine):
    gateway = await serve(model(engine), access_log=False, **LIMITED)
    process = psutil.Process(gateway.process.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    async with gateway.under_load() as statuses:
        process.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
        assert ".db: disk" in await wait_for_store_error(gateway)
        assert await gateway.metric("unsent_requests")
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
    await wait_until_synced(gateway)
    assert set(statuses) == {200}
    assert await gateway.used() == expected_counts(len(statuses))


async def test_a_file_in_a_newer_format_is_reported_and_not_modified(serve, engine, tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "later.db")) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    gateway = await serve(model(engine), store=str(path))
    assert (await gateway.post(chat())).status == 200
    assert "it is in format 2" in (await gateway.get("/usage")).error["message"]
    assert path.read_bytes() == before


async def test_no_request_waits_for_a_locked_file(serve, engine, tmp_path):
    gateway = await serve(model(engine), store=str(path := tmp_path / "usage.db"), **LIMITED)
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
        database.execute("BEGIN EXCLUSIVE")
        async with gateway.under_load() as statuses:
            assert "locked" in await wait_for_store_error(gateway)
    await wait_until_synced(gateway)
    assert await gateway.used() == expected_counts(len(statuses))


@pytest.mark.parametrize("outage", ["killed", "silent", "full"])
async def test_a_valkey_outage_fails_no_request_and_counts_nothing_twice(serve, engine, valkey, outage):
    gateway = await serve(model(engine), store=valkey.url, **LIMITED)
    async with gateway.under_load() as statuses:
        if outage == "killed":
            valkey.kill()
        elif outage == "silent":
            # On SIGCONT, it runs each sync that had timed out in the gateway.
            valkey.process.send_signal(signal.SIGSTOP)
        else:
            valkey.run("CONFIG", "SET", "maxmemory", 1)
        assert "valkey://127.0.0.1" in await wait_for_store_error(gateway)
        so_far = len(statuses)
        await until(lambda: len(statuses) > so_far + 400)
        if outage == "killed":
            await valkey.start()
        elif outage == "silent":
            valkey.process.send_signal(signal.SIGCONT)
        else:
            valkey.run("CONFIG", "SET", "maxmemory", 0)
        await until(lambda: gateway.metric("store_up"))
    await wait_until_synced(gateway)
    assert set(statuses) == {200}
    assert await gateway.used() == expected_counts(len(statuses))
    await until(lambda: [line["state"] for line in gateway.logged("store")][-2:] == ["down", "up"])
    assert PASSWORD not in gateway.log


async def test_limits_hold_without_valkey_and_unsent_counts_outlive_a_restart(serve, engine, valkey):
    gateway = await serve(model(engine), store=valkey.url, keys={"a": {"key": "k", "tokens-per-day": 54}}, key="k")
    await gateway.post(chat())
    valkey.kill()
    assert [(await gateway.post(chat())).status for _ in range(3)] == [200, 200, 429]
    assert (await gateway.get("/usage")).error["code"] == "store_unavailable"
    await gateway.restart()
    await valkey.start()
    await wait_until_synced(gateway)
    assert await gateway.used() == expected_counts(3)
    assert (await gateway.post(chat())).status == 429
    await until(lambda: not list(gateway.folder.glob("unsent/*/*")))


async def test_a_valkey_in_a_newer_format_is_reported_and_not_modified(serve, engine, valkey):
    valkey.run("SET", "patchbay:format", 2)
    gateway = await serve(model(engine), store=valkey.url, **LIMITED)
    assert (await gateway.post(chat())).status == 200
    assert "it is in format 2" in await wait_for_store_error(gateway)
    assert valkey.run("DBSIZE") == 1
