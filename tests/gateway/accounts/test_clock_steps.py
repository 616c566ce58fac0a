"""Usage and budgets when the wall clock is stepped."""

import random

import pytest

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
STEPS = [sign * size for size in (2 * HOUR, 13 * HOUR, 2 * DAY, YEAR) for sign in (1, -1)]
NOW = "2026-12-31T22"


async def test_usage_lands_in_the_right_hour_after_any_clock_steps(accounts, clock, store_location):
    gateway, rng, total = await accounts(store_location, "ann"), random.Random(0), 0
    for _ in range(12):
        right = clock.now
        for step in [*rng.sample(STEPS, rng.randint(1, 3)), 0]:
            await gateway.spend("ann", tokens := rng.randint(1, 100))
            total += tokens
            clock.now = right + step
        await gateway.accounting.flush()
        assert gateway.spent("ann") == [total, total]
    clock.wait(2 * YEAR)
    assert await gateway.tokens(by="day", since="2025-01-01") == {NOW[:10]: total}
    assert await gateway.tokens(by="hour", since="2026-12-30", until="2027-01-02") == {NOW: total}
    assert gateway.accounting.warning is None


@pytest.mark.parametrize("ahead", [13 * HOUR, YEAR])
async def test_a_clock_that_started_ahead_neither_resets_a_budget_nor_delays_its_reset(accounts, clock, ahead):
    clock.step(ahead)
    gateway = await accounts(None, "ann")
    await gateway.spend("ann", 10_000)
    clock.step(-ahead)
    await gateway.spend("ann", 1)
    assert gateway.spent("ann") == [10_001, 10_001]
    assert gateway.callers["ann"].budgets[1].error().retry_after == 1.5 * HOUR
    clock.wait(900)
    assert await gateway.tokens(by="hour") == {NOW: 10_001}
    assert gateway.spent("ann") == [10_001, 10_001]
    clock.wait(ahead - 900)
    await gateway.accounting.flush()
    assert gateway.spent("ann") == [0, 0]


async def test_usage_counted_while_the_clock_was_behind_stays_in_its_period(accounts, clock):
    clock.step(-YEAR)
    gateway = await accounts(None, "ann")
    await gateway.spend("ann", 100)
    clock.step(YEAR)
    await gateway.spend("ann", 1)
    assert (gateway.spent("ann"), await gateway.tokens(by="hour")) == ([1, 1], {NOW: 1})
