"""`GET /usage` and `patchbay usage`."""

import asyncio
import csv
import io
import json
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.gateway.accounts import sqlite_store
from serving.gateway.accounts.accounting import open_store
from serving.gateway.accounts.periods import DAY, MONTH, cover
from serving.gateway.accounts.query_limits import MAX_QUERIES_PER_KEY
from serving.gateway.accounts.store import Batch
from serving.gateway.api.errors import ApiError
from testkit.terminal import patchbay
from tests.gateway.harness import chat, hypothesis_settings, model

FORMULA = '=HYPERLINK("x");+1\x1b[2J'
KEYS = {"admin": {"key": "sk-admin", "admin": True}, "ann": "sk-ann", FORMULA: "sk-odd"}


def day(ago):
    return str(datetime.now(UTC).date() - timedelta(days=ago))


@pytest.fixture
async def team(serve, engine, tmp_path):
    store = open_store(path := tmp_path / "usage.db")
    past = [(f"{day(ago)}T23", "ann", "m", [1, 1000 * ago, 0, 0, 0, 0]) for ago in (1, 29, 30)]
    await store.sync("earlier", [Batch("earlier", 1, past)], [], day(0))
    await store.close()
    gateway = await serve(models={"m": model(engine), "n": model(engine)}, keys=KEYS, key="sk-admin", store=str(path))
    for key, name in [("sk-ann", "m"), ("sk-ann", "n"), ("sk-odd", "n")]:
        await gateway.post(chat(model=name), key=key)
    return gateway


async def test_a_key_sees_its_own_usage_and_an_admin_everyones(team):
    async def prompts(query, **options):
        report = await team.usage(query, **options)
        return [(*(row[group] for group in report["by"]), row["prompt_tokens"]) for row in report["rows"]]

    assert await prompts("") == [("ann", 30_022), (FORMULA, 11)]
    assert await prompts("by=model") == [("m", 30_011), ("n", 22)]
    assert await prompts("by=day&since=1d") == [(day(1), 1000), (day(0), 33)]
    assert await prompts("by=hour,key&since=30d&until=30d") == [(f"{day(30)}T23", "ann", 30_000)]
    assert await prompts("key=ann&model=n") == [("ann", 11)]
    assert await prompts("", key="sk-odd") == [(FORMULA, 11)]
    assert await prompts("by=model", key="sk-odd") == [("n", 11)]
    assert (await team.get("/usage?key=ann", key="sk-odd")).status == 403
    assert (await team.get("/usage", key=None)).status == 401


async def test_an_invalid_query_gets_a_400_with_the_cause(gateway):
    for query, cause in {
        "by=team": "'by' takes",
        "by=day,hour": "'by' takes",
        "since=01/02/2027": "'since' must be a day",
        "since=1d&until=2d": "which is after",
        "sinse=1d": "Unknown parameter 'sinse'",
        "by=hour,key&since=99d": "over 200 periods",
    }.items():
        response = await gateway.get(f"/usage?{query}")
        assert (response.status, cause in response.error["message"]) == (400, True), response.body
    assert (await gateway.usage("since=0001-01-01"))["rows"] == []


async def test_one_keys_queries_block_neither_other_keys_nor_writes(accounts):
    gateway, release = await accounts(None, "ann", "bob"), asyncio.Event()
    read = gateway.accounting.store.read

    async def slow_for_ann(periods, keys):
        if keys == ["ann"]:
            await release.wait()
        return await read(periods, keys)

    gateway.accounting.store.read = slow_for_ann
    queries = asyncio.gather(*(gateway.report("ann") for _ in range(60)), return_exceptions=True)
    await gateway.spend("bob", 5)
    assert await asyncio.wait_for(gateway.tokens("bob"), 30) == {"bob": 5}
    release.set()
    rejected = [each.status for each in await queries if isinstance(each, ApiError)]
    assert rejected == [429] * (60 - MAX_QUERIES_PER_KEY)


async def test_errors_leak_nothing_about_other_keys(accounts, monkeypatch, tmp_path):
    async def error(name, **query):
        with pytest.raises(ApiError) as caught:
            await gateway.report(name, **query)
        return caught.value.status, str(caught.value)

    gateway = await accounts(None, "ann", "bob", "cy")
    for name in ("ann", "bob", "cy"):
        await gateway.spend(name, 5)
    assert await error("ann", key="bob") == await error("ann", key="nobody")
    monkeypatch.setattr(sqlite_store, "MAX_ROWS", 2)
    assert "too much to read" in (await error("admin"))[1]
    assert await gateway.tokens("ann") == {"ann": 5}
    (path := tmp_path / "hidden.db").write_text("not a database, " * 99)
    gateway = await accounts(path, "ann")
    assert ["hidden.db" in (await error(name))[1] for name in ("admin", "ann")] == [True, False]


async def test_the_command_prints_a_table_json_and_escaped_csv(team):
    def usage(*words):
        return asyncio.to_thread(patchbay, "usage", "--url", team.url, *words, env={"PATCHBAY_API_KEYS": "sk-admin"})

    table, as_json, as_csv, bad = await asyncio.gather(usage(), usage("--json"), usage("--csv"), usage("--by", "x"))
    assert table.stdout.splitlines()[-1].split() == ["Total", "5", "30,033", "15", "21"]
    assert "\x1b" not in table.stdout
    assert json.loads(as_json.stdout) == await team.usage()
    _, ann, odd = csv.reader(io.StringIO(as_csv.stdout))
    assert ann == ["ann", "4", "30022", "10", "14", "0", "0"]
    assert odd[0] == "'=HYPERLINK(\"x\");'+1\\x1b[2J"
    assert (bad.returncode, "'by' takes" in bad.stderr) == (2, True)


@hypothesis_settings
@given(st.dates(date(2026, 1, 1), date(2029, 1, 1)), st.integers(0, 400), st.sampled_from([MONTH, DAY]))
def test_periods_cover_each_day_once(first, length, coarsest):
    periods = set(listed := list(cover(first, first + timedelta(days=length), coarsest)))
    assert len(periods) == len(listed)
    for offset in range(-31, length + 32):
        name = str(first + timedelta(days=offset))
        assert sum(name[:end] in periods for end in range(7, 11)) == (0 <= offset <= length)
