"""Three gateways on one real Valkey. `-s` prints the figures."""

import asyncio
import itertools
import json
import time
from collections import Counter

import pytest

from tests.gateway.fake_engine import DONE, USAGE, event, says, streams, waits_for
from tests.gateway.harness import chat, model, until

pytestmark = pytest.mark.slow

CLIENTS, TOKENS = 12, 18
STREAM = streams(event("a"), b'data: {"choices":[],"usage":%b}\n\n' % json.dumps(USAGE).encode() + DONE)


@pytest.fixture
def three_gateways(serve, engine, valkey):
    async def start(**limits):
        keys = {"a": {"key": "sk-a", **limits}}
        return [await serve(model(engine), store=valkey.url, keys=keys, key="sk-a") for _ in range(3)]

    return start


async def send_load(gateways, done, **body):
    """Run clients that each cycle through the gateways until `done`. Returns the number of 200s."""
    statuses = Counter()

    async def client(number):
        for gateway in itertools.islice(itertools.cycle(gateways), number, None):
            if done(statuses):
                return
            status = (await gateway.post(chat(**body))).status
            statuses[status] += 1
            await asyncio.sleep(0.02 * (status != 200))

    await asyncio.gather(*map(client, range(CLIENTS)))
    assert statuses.keys() <= {200, 429}
    return statuses[200]


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1200}, {"tokens_per_minute": 1200 * TOKENS}], ids=min)
async def test_a_shared_rate_limit_is_accurate_to_a_tenth(three_gateways, limit):
    gateways = await three_gateways(**limit)
    started = time.monotonic()
    burst = await send_load(gateways, lambda statuses: statuses[429])
    assert burst == pytest.approx(1200 + 20 * (time.monotonic() - started), rel=0.1)
    started = time.monotonic()
    served = await send_load(gateways, lambda _: time.monotonic() > started + 8)
    rate = served / (time.monotonic() - started)
    print(f"\n{limit}: {rate:.2f} requests a second, where the limit is 20")
    assert rate == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_budget_is_overshot_by_no_more_than_the_requests_in_flight(three_gateways, engine, stream):
    engine.handler = STREAM if stream else says("Hello")
    gateways = await three_gateways(tokens_per_month=200 * TOKENS)
    served = await send_load(gateways, lambda statuses: statuses[429] > 100, stream=stream)
    print(f"\nStreamed: {stream}. {served} requests on a budget for 200, from {CLIENTS} clients")
    assert 200 <= served < 200 + CLIENTS
    assert [(await gateway.used())[0] for gateway in gateways] == 3 * [served]


async def test_a_stream_frees_its_concurrency_before_its_last_event(three_gateways, engine):
    engine.handler = STREAM
    for gateway, other in itertools.permutations(await three_gateways(concurrency=1), 2):
        async with gateway.open(chat(stream=True)) as response:
            assert response.status == 200
            assert await response.content.readuntil(DONE) == event("a") + DONE
            assert (await other.post(chat())).status == 200


async def test_concurrency_is_shared_and_a_killed_gateways_lease_expires(three_gateways, engine):
    engine.handler = waits_for(release := asyncio.Event())
    first, second, third = await three_gateways(concurrency=2)
    held = [asyncio.create_task(gateway.post(chat())) for gateway in (first, second)]
    await until(lambda: engine.active == 2)
    await asyncio.sleep(6)  # Longer than a lease.
    assert (await third.post(chat())).error["code"] == "concurrency_limit_exceeded"
    first.process.kill()
    engine.handler = says("Hello")

    async def admitted():
        return (await third.post(chat())).status == 200

    await until(admitted, pause=0.2)
    release.set()
    assert (await asyncio.gather(*held, return_exceptions=True))[1].status == 200
