"""Compares the ledger with a real engine's counters. `-s` prints both."""

import asyncio
import json

import pytest

from serving.engine.http import http_request
from serving.engine.ports import LOOPBACK
from tests.gateway.accounts.random_requests import KEYS, TEXT, assert_ledger_follows_counters, counter_deltas, counters
from tests.gateway.harness import CHAT, chat, model, until

pytestmark = pytest.mark.slow

BODIES = {
    CHAT: chat(TEXT, "default", max_tokens=5),
    "/v1/completions": {"model": "default", "prompt": TEXT, "max_tokens": 5},
    "/v1/responses": {"model": "default", "input": TEXT, "max_output_tokens": 5},
    "/v1/messages": chat(TEXT, "default", max_tokens=5),
}


@pytest.fixture
async def demo(demo_engines):
    return await asyncio.to_thread(demo_engines(1)[0].ready)


@pytest.fixture
async def gateway(serve, demo):
    gateway = await serve(models={"demo": model(demo, aliases="default")}, checks={"health-timeout": 60})
    await gateway.wait_for_replicas("state", "serving")
    return gateway


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", BODIES)
async def test_the_ledger_equals_the_engines_counters(gateway, demo, path, stream):
    before = counters(demo)
    for _ in range(2):
        response = await gateway.post(BODIES[path] | {"stream": stream}, path)
        assert (response.status, response.headers["x-patchbay-model"]) == (200, "demo"), response.body
    used = await gateway.used()
    print(f"\n{path}: the ledger has {used}, and vLLM {counter_deltas(before, demo)}")
    assert used == [2, *counter_deltas(before, demo), 0, 0]
    assert all(used[:4])


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_stream_that_asked_for_no_usage_is_as_the_engine_would_send_it(gateway, demo, path):
    def fields(stream):
        events = (line.removeprefix(b"data: ") for line in stream.splitlines() if line.startswith(b"data: {"))
        return [sorted(json.loads(event)) for event in events]

    body = {"model": "demo", "max_tokens": 1, "stream": True} | (
        chat(model="demo") if path == CHAT else {"prompt": "A"}
    )
    _, direct = await asyncio.to_thread(
        http_request, LOOPBACK, demo.port, path, timeout=120, json=json.dumps(body).encode()
    )
    assert fields((await gateway.post(body, path)).body) == fields(direct) != []


async def test_the_ledger_equals_the_engines_counters_for_random_and_aborted_requests(serve, demo):
    gateway = await serve(models={"demo": model(demo)}, keys=KEYS, key="plain", checks={"health-timeout": 60})
    await assert_ledger_follows_counters(gateway, demo, "demo")


async def test_a_background_response_is_counted_whether_it_ends_or_is_cancelled(serve, demo):
    gateway = await serve(models={"demo": model(demo, stored_responses=True)}, keys=KEYS, key="plain")
    await gateway.wait_for_replicas("state", "serving")
    before, body = counters(demo), {"input": TEXT, "background": "yes", "ignore_eos": True}
    short = (await gateway.post(body | {"max_output_tokens": 6}, "/v1/responses")).json["id"]
    async with gateway.open(body | {"max_output_tokens": 6, "stream": 1}, "/v1/responses") as response:
        await response.content.readline()
        response.close()
    made = (await gateway.post(body | {"max_output_tokens": 1500}, "/v1/responses")).json["id"]
    await until(lambda: counter_deltas(before, demo)[2] > 25)
    assert (await gateway.post(None, f"/v1/responses/{made}/cancel", key="budget")).status == 404
    assert (await gateway.post(None, f"/v1/responses/{made}/cancel")).status == 200
    await gateway.wait_for_replicas("load", 0)
    finished = (await gateway.get(f"/v1/responses/{short}")).json["usage"]
    assert finished["output_tokens"] == 6
    follow_up = {"input": "And?", "previous_response_id": short, "max_output_tokens": 1}
    assert (await gateway.post(follow_up, "/v1/responses")).json["usage"]["input_tokens"] > finished["total_tokens"]
    assert await gateway.used() == [6, *counter_deltas(before, demo), 0, 0]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": "4", "ignore_eos": True}),
        (CHAT, {"max_completion_tokens": 1500, "min_tokens": 1500, "stream": 1}),
        ("/v1/completions", {"prompt": ["One", "Two"], "max_tokens": 1500, "ignore_eos": True}),
        ("/v1/completions", {"prompt": "One", "max_tokens": 1500, "n": 2, "use_beam_search": True}),
    ],
    ids=["no limit", "min_tokens", "two prompts", "beam search"],
)
async def test_the_engine_holds_a_request_to_its_keys_budget(serve, demo, path, fields):
    keys = {"a": {"key": "a", "tokens-per-day": 40 if "prompt" in fields else 50 * int(fields.get("n", 1))}}
    gateway = await serve(models={"demo": model(demo)}, keys=keys, key="a", checks={"health-timeout": 60})
    await gateway.wait_for_replicas("state", "serving")
    before, budget = counters(demo), keys["a"]["tokens-per-day"]
    response = await gateway.post(({} if "prompt" in fields else chat(model="demo")) | fields, path)
    assert response.status == 200 or "use_beam_search" in fields, response.body
    prompt, _, output = counter_deltas(before, demo)
    assert budget / 2 < prompt + output <= budget
    assert (await gateway.used())[1:] == [*counter_deltas(before, demo), 0, 0]
