"""Budgets are enforced for any request size and any number of requests in flight."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from tests.gateway.fake_engine import reports_usage, responds, waits_for
from tests.gateway.harness import CHAT, chat, model, until

CONTEXT = 2000


def set_context_length(engine, tokens):
    engine.pages["/v1/models"] = responds(200, json.dumps({"data": [{"id": "m", "max_model_len": tokens}]}).encode())


async def generates_to_the_limit(request):
    """Reads limits as vLLM does. Each prompt is one token."""
    body = await request.json()
    prompts = len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1
    names = ("max_output_tokens",) if "input" in body else ("max_completion_tokens", "max_tokens")
    default = 16 if "prompt" in body else CONTEXT - 1
    limit = int(next((body[name] for name in names if body.get(name) is not None), default))
    if limit >= CONTEXT:
        return web.json_response({}, status=400)
    await asyncio.sleep(0.02)
    output = limit * prompts * int(body.get("n", 1))
    return web.json_response({"usage": {"prompt_tokens": prompts, "completion_tokens": output}})


def random_request(rng):
    as_type = rng.choice([int, float, str])
    limit = as_type(rng.choice([1, 50, 700, 1500]))
    n = as_type(rng.choice([1, 1, 2, 64]))
    return rng.choice(
        [
            (chat(), CHAT),
            (chat(n=n, max_tokens=limit), CHAT),
            (chat(n=n, max_tokens=1, max_completion_tokens=limit), CHAT),
            ({"prompt": ["a"] * rng.choice([1, 30]), "n": n, "max_tokens": limit}, "/v1/completions"),
            ({"prompt": ["a"] * 100}, "/v1/completions"),
            ({"input": "Hi", "max_tokens": 1}, "/v1/responses"),
            (chat(max_tokens=limit), "/v1/messages"),
        ]
    )


@pytest.mark.parametrize("gateways", [1, 2])
async def test_concurrent_requests_overspend_a_budget_by_at_most_a_tenth(serve, engine, valkey, gateways):
    set_context_length(engine, CONTEXT)
    engine.handler, rng = generates_to_the_limit, random.Random(gateways)
    budgets = {"small": 100, "middle": 3000, "large": 20_000}
    keys = {name: {"key": name, "tokens-per-day": budget} for name, budget in budgets.items()}
    store = {"store": valkey.url} if gateways > 1 else {}
    running = [await serve(model(engine), keys=keys, **store) for _ in range(gateways)]
    for key, budget in budgets.items():
        responses = await asyncio.gather(*(rng.choice(running).post(*random_request(rng), key=key) for _ in range(40)))
        assert {response.status for response in responses} == {200, 429}
        assert all(response.headers["x-should-retry"] == "false" for response in responses if response.status == 429)
        _, prompt, _, output, *_ = await running[0].used(key=key)
        # An engine that is not metered gets no limit that is within a prompt's length of its context.
        assert 0.8 * budget <= prompt + output <= 1.1 * budget


async def test_requests_with_no_limit_share_a_budget_and_none_is_rejected(serve, engine):
    set_context_length(engine, 262_144)
    engine.meter(reports_usage(10, 10))
    gateway = await serve(model(engine), keys={"a": {"key": "a", "tokens-per-day": 300_000}}, key="a")
    engine.handler = waits_for(release := asyncio.Event())
    requests = asyncio.gather(*(gateway.post(chat(str(number))) for number in range(30)))
    await until(lambda: engine.active >= 8)
    await asyncio.sleep(0.2)
    limits = [int(got.headers["x-patchbay-token-limit"]) for got in engine.received]
    assert sum(limits) <= 300_000
    assert min(limits) > 300_000 / 16
    release.set()
    responses = await requests
    assert {response.status for response in responses} == {200}
    assert min(int(response.headers["x-patchbay-max-tokens"]) for response in responses) > 18_000
    assert not any("max_tokens" in json.loads(got.body) for got in engine.received)


async def test_an_ample_budget_changes_no_limit(serve, engine):
    gateway = await serve(model(engine), keys={"a": {"key": "a", "tokens-per-month": 10**8}}, key="a")
    for limit in ({}, {"max_tokens": 500_000}):
        response = await gateway.post(chat(**limit))
        assert "x-patchbay-max-tokens" not in response.headers
        assert json.loads(engine.received[-1].body).get("max_tokens") == limit.get("max_tokens")


async def test_a_reservation_is_freed_however_its_request_ends(serve, engine):
    keys = {"a": {"key": "a", "tokens-per-day": 1000}}
    gateway = await serve(model(engine), keys=keys, key="a", timeouts={"reply": 5})
    for status in (400, 503):
        engine.handler = responds(status, b"{}")
        assert (await gateway.post(chat())).status == status
    engine.handler = waits_for(release := asyncio.Event())
    running = asyncio.create_task(gateway.post(chat()))
    await until(lambda: engine.active)
    async with gateway.raw(b"POST /v1/completions HTTP/1.1\r\nx-api-key: a\r\ncontent-length: 2\r\n\r\n{}"):
        await asyncio.sleep(0.1)
    release.set()
    assert [(await running).status, (await gateway.post(chat())).status, len(engine.received)] == [200, 200, 4]


async def test_an_engines_rejection_for_the_budget_is_not_retried(serve, engine, second_engine):
    engine.handler = second_engine.handler = responds(429, b'{"error": {"code": "budget_exceeded"}}')
    gateway = await serve(model(engine, second_engine))
    response = await gateway.post(chat())
    assert (response.status, response.headers["x-should-retry"], len(engine.received + second_engine.received)) == (
        429,
        "false",
        1,
    )
