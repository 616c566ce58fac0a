"""Spending survives store failures, and gateways that share a store see each other's spending."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from serving.gateway.accounts.store import UNKNOWN_MODEL
from tests.gateway.harness import until
from tests.gateway.real_valkey import PASSWORD, RunningValkey

pytestmark = pytest.mark.usefixtures("clock")


async def test_other_gateways_see_a_reservation_until_they_see_its_usage(accounts, store_location):
    here, there = await accounts(store_location, "ann"), await accounts(store_location, "ann")
    await until(lambda: here.accounting.sync_required and there.accounting.sync_required)
    mine, theirs = here.callers["ann"], there.callers["ann"]

    async def seen():
        await there.accounting.sync_limits(theirs, entering=False)
        return there.spent("ann")[1], theirs.reserved_elsewhere

    for spent in range(0, 1000, 100):
        mine.reserved += 100
        await here.accounting.sync_limits(mine, entering=False)
        assert await seen() == (spent, 100)
        here.count("ann", 100)
        mine.reserved -= 100
        here.accounting.schedule_sync(mine)
        while (view := await seen()) != (spent + 100, 0):
            assert view == (spent, 100)


async def test_reports_and_shutdown_wait_for_tracked_counts(accounts):
    async def count_late():
        await asyncio.sleep(0.1)
        gateway.count("ann", 5)

    gateway = await accounts(None, "ann")
    gateway.accounting.track(asyncio.create_task(count_late()))
    assert await gateway.tokens() == {"ann": 5}
    gateway.accounting.track(asyncio.create_task(count_late()))
    await gateway.stop()
    assert await (await accounts()).tokens() == {"ann": 10}


@pytest.mark.parametrize("lost", ["folder", "ledger.db", "backup"])
async def test_a_ledger_removed_under_two_gateways_is_written_back_whole(accounts, tmp_path, lost):
    gateways, folder = [await accounts(None, "ann") for _ in range(2)], tmp_path / "data/usage"
    await gateways[0].spend("ann", 1)
    with (
        contextlib.closing(sqlite3.connect(folder / "ledger.db")) as database,
        contextlib.closing(sqlite3.connect(tmp_path / "backup")) as backup,
    ):
        database.backup(backup)
    await gateways[1].spend("ann", 10)
    if lost == "folder":
        shutil.rmtree(folder.parent)
    elif lost == "backup":
        (tmp_path / "backup").replace(folder / "ledger.db")
    else:
        (folder / lost).unlink()
    await asyncio.gather(*(gateway.spend("ann", 100) for gateway in gateways))
    for gateway in gateways:
        assert "written back" in (await gateway.report())["store_warning"]
        await gateway.stop()
    assert await (await accounts()).tokens(by="model") == {"m": 211}


async def test_restarts_while_the_store_is_down_keep_budgets_and_one_spool(accounts, tmp_path):
    gateway = await accounts(path := tmp_path / "usage.db", "ann")
    await gateway.spend("ann", 100)
    await gateway.stop()
    path.rename(tmp_path / "away")
    path.write_text("not a database, " * 99)
    for restarts in range(4):
        gateway = await accounts(path, "ann")
        assert (gateway.spent("ann")[1], gateway.accounting.ledger.unsent_requests()) == (100 + restarts, restarts)
        gateway.count("ann", 1)
        await gateway.stop()
    assert len(list(tmp_path.glob("data/unsent/*/*"))) == 1
    (tmp_path / "away").replace(path)
    gateway = await accounts(path, "ann")
    assert (await gateway.tokens(), gateway.accounting.warning) == ({"ann": 104}, None)


async def test_spending_is_restored_once_to_an_emptied_store(accounts, store_location, clock, request):
    clock.wait(-86400)
    gateway = await accounts(store_location, "ann")
    await gateway.spend("ann", 1000)
    clock.wait(86400)
    await gateway.spend("ann", 100)
    await gateway.stop()
    if isinstance(store_location, str):
        request.getfixturevalue("valkey").run("FLUSHALL")
    else:
        store_location.unlink()
    gateways = [await accounts(store_location, "ann") for _ in range(2)]
    await gateways[1].spend("ann", 1)
    assert gateways[1].spent("ann") == [1101, 101]
    assert await gateways[0].tokens(by="model", since="2026-12-01") == {UNKNOWN_MODEL: 1100, "m": 1}
    assert "has lost usage" in (await gateways[0].report())["store_warning"]
    assert gateways[0].accounting.store.name not in str(await gateways[0].report("ann"))


@pytest.mark.slow
async def test_after_a_failover_the_new_primary_gets_the_counts(accounts, valkey, cleanup, new_port, tmp_path):
    spare = RunningValkey(tmp_path / "spare", spare_port := new_port())
    cleanup.callback(spare.kill)
    await spare.start()
    primary = int(valkey.url.rpartition(":")[2])

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        """As a Service does: a connection stays with the server that it first reached."""
        upstream = await asyncio.open_connection("127.0.0.1", primary)
        await asyncio.gather(pipe(reader, upstream[1]), pipe(upstream[0], writer))

    cleanup.callback((await asyncio.start_server(forward, "127.0.0.1", port := new_port())).close)
    gateway = await accounts(f"valkey://:{PASSWORD}@127.0.0.1:{port}", "ann")
    await gateway.spend("ann", 100)
    valkey.run("REPLICAOF", "127.0.0.1", primary := spare_port)
    await gateway.spend("ann", 1)
    await until(lambda: not gateway.accounting.ledger.unsent() and not gateway.accounting.problem)
    assert (await gateway.tokens(), gateway.spent("ann")) == ({"ann": 101}, [101, 101])
    assert spare.run("HEXISTS", "patchbay:usage:2026-12", "ann")


@pytest.mark.slow
async def test_shutdown_can_wait_for_the_store(accounts, valkey, monkeypatch):
    monkeypatch.setenv("PATCHBAY_FLUSH_SECONDS", "60")
    gateway = await accounts(valkey.url, "ann")
    valkey.kill()
    await gateway.spend("ann", 5)
    stopping = asyncio.create_task(gateway.stop())
    await asyncio.sleep(0.6)
    await valkey.start()
    await stopping
    assert valkey.run("HEXISTS", "patchbay:usage:2026-12", "ann")


@pytest.mark.slow
async def test_a_lease_from_before_the_clock_was_set_back_is_ignored(accounts, valkey):
    valkey.run("HSET", "patchbay:limits:ann", "dead", f"3 {valkey.run('TIME')[0] + 3600} 500")
    caller = (await accounts(valkey.url, "ann")).callers["ann"]
    assert (caller.active_elsewhere, caller.reserved_elsewhere) == (0, 0)
