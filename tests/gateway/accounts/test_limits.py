"""Budgets, token rate limits and key expiry, in one gateway."""

import asyncio
from datetime import UTC, datetime, timedelta

import openai
import pytest

from serving.gateway.accounts import rate_limits
from serving.gateway.accounts.periods import DAY, MONTH
from tests.gateway.fake_engine import waits_for
from tests.gateway.harness import chat, model, until

TOKENS = 18  # of each of the fake engine's responses


@pytest.fixture
def limited(serve, engine):
    return lambda **limits: serve(model(engine), keys={"a": {"key": "sk-a", **limits}, "b": "sk-b"}, key="sk-a")


async def test_a_spent_budget_says_when_it_resets_and_survives_a_restart(limited, engine):
    gateway = await limited(tokens_per_day=2 * TOKENS, tokens_per_month=1000)
    left = [(await gateway.post(chat())).headers["x-ratelimit-remaining-tokens"] for _ in range(2)]
    assert left == [str(TOKENS), "0"]
    await gateway.restart()
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="sk-a") as client:
        with pytest.raises(openai.RateLimitError) as error:
            await client.chat.completions.create(**chat())
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
    assert error.value.code == "budget_exceeded"
    assert f"resets at {midnight:%Y-%m-%d}T00:00:00Z" in error.value.message
    wait = int(error.value.response.headers["retry-after"])
    assert wait == pytest.approx((midnight - datetime.now(UTC)).total_seconds(), abs=60)
    assert await gateway.metric("requests_total", status="429") == 1
    assert len(engine.received) == 2
    assert [budget["left"] for budget in (await gateway.usage())["budgets"]] == [1000 - 2 * TOKENS, 0]
    assert (await gateway.post(chat(), key="sk-b")).status == 200


async def test_responses_have_rate_limit_headers_and_the_token_rate_is_enforced(limited):
    gateway = await limited(tokens_per_minute=1, requests_per_minute=2)
    first, second = [await gateway.post(chat()) for _ in range(2)]
    limits = {name[12:]: value for name, value in first.headers.items() if name.startswith("x-ratelimit-")}
    assert limits.pop("reset-tokens").startswith(("17m", "18m"))
    assert limits.pop("reset-requests").endswith("s")
    assert limits == {"limit-requests": "2", "remaining-requests": "1", "limit-tokens": "1", "remaining-tokens": "0"}
    assert (second.status, second.error["code"]) == (429, "rate_limit_exceeded")
    assert int(second.headers["retry-after"]) == pytest.approx(60 * TOKENS, abs=30)
    assert "x-ratelimit-limit-tokens" not in (await gateway.post(chat(), key="sk-b")).headers


async def test_a_limit_that_is_set_during_a_request_shows_in_its_response(limited, engine):
    gateway, engine.handler = await limited(), waits_for(release := asyncio.Event())
    request = asyncio.create_task(gateway.post(chat()))
    await until(lambda: engine.active)
    async with gateway.reloading():
        gateway.write_config({"m": model(engine)}, keys={"a": {"key": "sk-a", "requests-per-minute": 5}})
    release.set()
    assert (await request).headers["x-ratelimit-remaining-requests"] == "5"


async def test_a_key_works_until_it_expires(serve, engine):
    ends = {name: (datetime.now(UTC) + timedelta(minutes=ahead)).isoformat() for name, ahead in (("a", 9), ("b", -1))}
    gateway = await serve(model(engine), keys={name: {"key": f"sk-{name}", "expires": ends[name]} for name in ends})
    assert (await gateway.post(chat(), key="sk-a")).status == 200
    assert (await gateway.post(chat(), key="sk-b")).error["code"] == "expired_api_key"


@pytest.mark.parametrize(
    ("length", "now", "resets"),
    [
        (DAY, "2028-02-28T23:59Z", "2028-02-29"),
        (MONTH, "2028-02-01T00:00Z", "2028-03-01"),
        (MONTH, "2027-12-31T12:00Z", "2028-01-01"),
    ],
)
def test_a_budget_resets_in_its_next_period(monkeypatch, length, now, resets):
    def set_clock(moment, early=0):
        monkeypatch.setattr(rate_limits, "time", lambda: datetime.fromisoformat(moment).timestamp() - early)

    set_clock(now)
    budget = rate_limits.Budget(length)
    budget.limit = 10
    budget.spend(12)
    assert budget.resets_at == f"{resets}T00:00:00Z"
    set_clock(budget.resets_at, early=1)
    assert budget.left() == -2
    set_clock(budget.resets_at)
    assert budget.left() == 10


def test_a_rate_limit_set_from_the_store_refills_only_after_a_delay(monkeypatch):
    rate = rate_limits.RateLimit("requests")
    rate.limit = 1200
    monkeypatch.setattr(rate_limits, "monotonic", lambda: 100)
    rate.set(0.99)
    monkeypatch.setattr(rate_limits, "monotonic", lambda: 100.01)
    assert rate.left() < 1
    monkeypatch.setattr(rate_limits, "monotonic", lambda: 110)
    assert rate.left() == pytest.approx(200, rel=0.1)
