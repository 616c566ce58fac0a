import asyncio

import pytest

from serving.gateway.accounts import accounting, ledger, migration, rate_limits, reports
from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Keyring
from serving.gateway.api.usage import Usage
from serving.gateway.config.schema import KeyConfig

BUDGET = 10_000


class AccountingHarness:
    """One gateway's accounting, with no server. Each key has a budget, and the key `admin` is an admin."""

    def __init__(self, store_location, names, positional):
        keyring = Keyring()
        limits = {"tokens_per_day": BUDGET, "tokens_per_month": 10 * BUDGET}
        keyring.replace({name: KeyConfig(key=(name,), admin=name == "admin", **limits) for name in ("admin", *names)})
        self.callers = keyring.callers
        self.accounting = Accounting(store_location, keyring, positional)
        self._task = asyncio.create_task(self.accounting.run())

    async def stop(self):
        self.accounting.close()
        await self._task

    def count(self, name, tokens):
        self.accounting.count(self.callers[name], "m", 1, Usage(prompt=0, completion=tokens, cached=0))

    async def spend(self, name, tokens):
        self.count(name, tokens)
        await self.accounting.flush()

    def spent(self, name):
        """Returns the tokens spent of the monthly budget and of the daily one."""
        return [budget.limit - budget.left() for budget in self.callers[name].budgets]

    def report(self, name="admin", **query):
        return reports.usage_report(self.accounting, self.callers[name], query)

    async def tokens(self, name="admin", by="key", **query):
        rows = (await self.report(name, by=by, **query))["rows"]
        return {row[by]: row["prompt_tokens"] + row["output_tokens"] for row in rows}


@pytest.fixture
def accounts(cleanup, monkeypatch, tmp_path):
    """A factory: `await accounts(store_location, "ann", "bob")`. All instances share a home and a data folder."""
    monkeypatch.setenv("PATCHBAY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATCHBAY_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(accounting, "_FLUSH_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(migration, "_STARTUP_WAIT_SECONDS", 60)

    async def start(store_location=None, *names, positional=None):
        started = AccountingHarness(store_location, names, positional or {})
        cleanup.push_async_callback(started.stop)
        await started.accounting.flush()
        return started

    return start


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.slow)])
def store_location(request, tmp_path):
    return tmp_path / "usage.db" if request.param == "sqlite" else request.getfixturevalue("valkey").url


class FakeClock:
    """The clock that accounting sees. It starts at 2026-12-31T22:30Z, the day of the released ledgers."""

    now, uptime = 1798756200, 1000

    def step(self, seconds):
        self.now += seconds

    def wait(self, seconds):
        self.now, self.uptime = self.now + seconds, self.uptime + seconds


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (rate_limits, accounting, ledger, reports):
        monkeypatch.setattr(module, "time", lambda: clock.now)
    for module in (rate_limits, ledger):
        monkeypatch.setattr(module, "monotonic", lambda: clock.uptime)
    return clock
