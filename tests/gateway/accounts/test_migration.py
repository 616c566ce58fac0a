"""The ledgers and spools of release 0.2.0, which its own code wrote.

One ledger is still in its write-ahead log, after `kill -9`. The other was locked through two stops, so it has a
spool in which one batch appears twice.
"""

import asyncio
import contextlib
import itertools
import shutil
import sqlite3
from pathlib import Path

import pytest

from serving.catalog.paths import data_home
from serving.gateway.accounts import migration
from serving.gateway.accounts.accounting import open_store
from serving.gateway.accounts.files import short_hash
from serving.gateway.accounts.store import Batch, StoreError
from serving.gateway.config.keys import derived_name
from testkit.terminal import patchbay
from tests.gateway.harness import model, until

RELEASED = Path(__file__).parents[2] / "released" / "0.2.0" / "home"
KILLED, LOCKED = "usage/49faaab85abe.db", "usage/7efe4fa1b172.db"
ALL = {"team": 3003, "env-1": 703, "env-2": 62}
HOUR = "2026-12-31T21"


@pytest.fixture
def home(tmp_path, clock):
    return shutil.copytree(RELEASED, tmp_path / "home")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {path.relative_to(folder): content for path in files if (content := path.read_bytes())}


async def write(store_location, writer, number, key, tokens):
    store = open_store(store_location)
    await store.sync(writer, [Batch(writer, number, [(HOUR, key, "m", [1, 0, 0, tokens, 0, 0])])], [], HOUR[:10])
    await store.close()


def test_the_data_folder_is_not_a_cache(monkeypatch):
    for name in ("PATCHBAY_DATA", "PATCHBAY_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert data_home() == Path.home() / ".local/share/patchbay"
    for name, folder in [("XDG_DATA_HOME", "/x/patchbay"), ("PATCHBAY_HOME", "/x"), ("PATCHBAY_DATA", "/y")]:
        monkeypatch.setenv(name, folder.removesuffix("/patchbay"))
        assert data_home() == Path(folder)


async def test_gateways_that_start_together_merge_everything_once(accounts, home):
    shutil.copy(home / LOCKED, home / "usage/a copy?.db")
    (home / "usage/0.db").write_text("not a database, " * 99)
    (home / "usage/1.db").touch()
    before = contents(home)
    for _ in range(2):
        gateways = await asyncio.gather(accounts(None, "team"), accounts(None, "team"))
        for gateway in gateways:
            assert gateway.spent("team") == [3003, 3003]
            assert await gateway.tokens() == ALL
            assert await gateway.tokens(by="hour") == {HOUR: sum(ALL.values())}
            assert "0.db: file is not a database" in gateway.accounting.warning
        await asyncio.gather(*(gateway.stop() for gateway in gateways))
    assert contents(home) == before


async def test_an_interrupted_merge_is_finished_later(home, store_location, monkeypatch):
    monkeypatch.setattr(migration, "_MERGE_BATCH_ROWS", 5)
    store = open_store(store_location)
    merge = store.merge
    for allowed in itertools.count(1):
        calls = itertools.count(1)

        async def failing(source, rows, allowed=allowed, calls=calls):
            await merge(source, rows)
            if next(calls) == allowed:
                raise StoreError("the reply was lost")

        store.merge = failing
        with contextlib.suppress(StoreError):
            await migration.Migration(home, store, pytest.fail).run()
            break
    assert allowed > 2
    for period in ("2026-12", "2026-12-3", "2026-12-31", HOUR):
        assert {key: counts[1] + counts[3] for _, key, _, counts in await store.read([period], None)} == ALL
    await store.close()


async def test_an_older_gateway_may_keep_writing_and_flush_its_spool(accounts, home, monkeypatch):
    monkeypatch.setattr(migration, "_POLL_SECONDS", 0.01)
    gateway = await accounts(None, "team")
    await write(home / LOCKED, "51284930a64eceecd77dd702", 2, "env-1", 400)
    await write(home / LOCKED, "later", 1, "team", 7)
    await until(lambda: gateway.spent("team") == [3010, 3010])
    assert await gateway.tokens() == ALL | {"team": 3010}


async def test_budgets_do_not_wait_for_a_long_history(accounts, home, monkeypatch):
    merge_ledger, release = migration.merge_ledger, asyncio.Event()

    async def slow_for_history(store, path, spooled, periods):
        if not periods:
            await release.wait()
        return await merge_ledger(store, path, spooled, periods)

    monkeypatch.setattr(migration, "merge_ledger", slow_for_history)
    monkeypatch.setattr(migration, "_STARTUP_WAIT_SECONDS", 0.01)
    gateway = await accounts(None, "team", "ann", positional={"env-1": "ann"})
    assert (gateway.spent("team"), gateway.spent("ann")) == ([3003, 3003], [703, 703])
    assert "still being merged" in gateway.accounting.warning
    release.set()
    await until(lambda: not gateway.accounting.warning)
    for by, period in {"hour": HOUR, "day": HOUR[:10]}.items():
        assert await gateway.tokens(by=by) == {period: sum(ALL.values())}


async def test_a_spool_is_merged_though_its_ledger_is_damaged(accounts, home):
    (home / LOCKED).write_bytes((home / LOCKED).read_bytes()[:5000])
    assert await (await accounts()).tokens() == {"team": 3003, "env-1": 401, "env-2": 41}


async def test_a_positional_name_belongs_only_to_its_first_owner(accounts, home, tmp_path):
    first = await accounts(None, "ann", positional={"env-1": "ann"})
    await first.spend("ann", 1000)
    assert (first.spent("ann"), await first.tokens("ann")) == ([1703, 1703], {"ann": 1703})
    await first.stop()
    shutil.rmtree(tmp_path / "data/spent")
    later = await accounts(None, "bob", "cy", positional={"env-1": "bob", "env-2": "cy"})
    assert (later.spent("bob"), await later.tokens("bob"), await later.tokens("cy")) == ([0, 0], {}, {})
    assert await later.tokens() == {"team": 3003, "ann": 1703, "env-2": 62}


async def test_a_configured_store_adopts_its_old_spool_and_separates_real_names(accounts, home, store_location):
    await write(store_location, "earlier", 1, "file-1", 5)
    store = open_store(store_location)
    spool = next(home.glob("unsent/*")).rename(home / "unsent" / short_hash(store.name))
    await store.close()
    first = await accounts(store_location, "ann", "file-1", positional={"env-1": "ann"})
    assert (first.spent("ann"), first.spent("file-1")) == ([401, 401], [5, 5])
    await first.stop()
    assert len(list(spool.glob("*/*.taken"))) == 2
    later = await accounts(store_location, "ann", "env-1", "bob", positional={"file-1": "bob"})
    await later.spend("env-1", 9)
    await write(store_location, "earlier", 2, "env-1", 100)
    assert await later.tokens() == {"ann": 501, "env-2": 41, "env-1": 9, "file-1": 5}
    assert (await later.tokens("env-1"), later.spent("env-1")) == ({"env-1": 9}, [9, 9])


async def test_a_released_file_opens_in_place_and_stays_in_its_format(accounts, home):
    gateway = await accounts(home / KILLED, "team")
    await gateway.spend("team", 1)
    assert await gateway.tokens() == {"team": 3004}
    with contextlib.closing(sqlite3.connect(home / KILLED)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


@pytest.mark.slow
async def test_a_gateway_gives_plain_keys_their_released_usage(serve, engine, home):
    environment = {"PATCHBAY_HOME": str(home), "PATCHBAY_API_KEYS": "sk-alice,sk-bob"}
    gateway = await serve(model(engine), environment=environment)
    [row] = (await gateway.usage("since=2026-12-31", key="sk-bob"))["rows"]
    assert (row["key"], row["output_tokens"]) == (derived_name("sk-bob"), 60)


@pytest.mark.slow
async def test_the_command_moves_a_ledger_to_a_valkey_once(accounts, home, valkey, tmp_path):
    await (await accounts(None, "ann", positional={"env-1": "ann"})).stop()
    gateway = await accounts(valkey.url, "ann", "bob", positional={"env-1": "bob"})
    ledger, environment = tmp_path / "data/usage/ledger.db", {"PATCHBAY_STORE": valkey.url}
    done = await asyncio.to_thread(patchbay, "merge-usage", ledger, ledger, __file__, env=environment)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == [f"{gateway.accounting.store.name}.", "new."]
    assert (done.returncode, "file is not a database" in done.stderr) == (1, True)
    assert await gateway.tokens() == {"team": 3003, "ann": 703, "env-2": 62}
