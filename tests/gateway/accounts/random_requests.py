"""Sends random requests on all four APIs, and compares the ledger with a real engine's counters after each.

PATCHBAY_TEST_SEED and PATCHBAY_TEST_REQUESTS choose another or a longer run.
"""

import asyncio
import contextlib
import os
import random
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from serving.engine.http import try_get
from serving.engine.ports import LOOPBACK
from tests.gateway.harness import CHAT, chat, until

SEED = int(os.environ.get("PATCHBAY_TEST_SEED", "1"))
REQUESTS = int(os.environ.get("PATCHBAY_TEST_REQUESTS", "40"))
PATHS = (CHAT, "/v1/completions", "/v1/responses", "/v1/messages")
KEYS = {"plain": {"key": "plain", "admin": True}, "budget": {"key": "budget", "tokens-per-day": 10**7}}
COUNTERS = ("prompt_tokens", "prompt_tokens_cached", "generation_tokens")
# Longer than a cache block, so that a second request has cached tokens.
TEXT = "The quick brown fox jumps over the dog. " * 5
TRUE = [True, 1, 1.0, "true", "yes", "on", "1", "T"]
FALSE = [False, 0, None, "false", "no", "off", "0"]


def random_request(rng, path, model):
    """Returns a body whose numbers and booleans have any of the forms that vLLM coerces."""

    def number(value):
        return rng.choice([value, float(value), str(value), f" {value} ", f"0{value}", f"{value}.0"])

    text = rng.choice(["Count to ten.", "Écris un poème.", TEXT])
    body = {"model": model, "stream": rng.choice(rng.choice([TRUE, TRUE, FALSE]))}
    if path == "/v1/completions":
        body["prompt"] = rng.choice([text, [text], [text, "Hello", text], [5, 6, 7], [[5, 6], [7, 8, 9]]])
    elif path == "/v1/responses":
        body["input"] = text
    else:
        body["messages"] = chat(text)["messages"]
    body["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = number(rng.choice([1, 3, 8]))
    extras = {
        "n": number(rng.choice([1, 2, 3])),
        "stream_interval": number(rng.choice([2, 9999])),
        "stream_options": rng.choice(
            [
                None,
                {},
                {"include_usage": rng.choice(TRUE + FALSE), "continuous_usage_stats": rng.choice(TRUE + FALSE)},
            ]
        ),
    }
    if path in ("/v1/responses", "/v1/messages"):  # These reject the other APIs' fields.
        return body
    return body | {name: value for name, value in extras.items() if rng.random() < 0.5}


def counters(engine):
    """Returns the engine's token counters. In a multi-stage pipeline, only the first stage generates text."""
    totals = Counter()
    for family in text_string_to_metric_families(try_get(LOOPBACK, engine.port, "/metrics").decode()):
        for sample in family.samples:
            if sample.labels.get("stage", "0") == "0":
                totals[sample.name] += sample.value
    return [int(totals[f"vllm:{name}_total"]) for name in COUNTERS]


def counter_deltas(before, engine):
    return [now - then for now, then in zip(counters(engine), before, strict=True)]


async def disconnect_early(request, engine, rng):
    """Cancel the request at once, or after the engine has generated a few tokens."""
    threshold = counters(engine)[2] + rng.choice([0, 3, 3, 10])
    task = asyncio.create_task(request)
    await asyncio.sleep(rng.uniform(0.01, 0.1))
    await until(lambda: task.done() or counters(engine)[2] >= threshold, 120)
    return "left" if task.cancel() else task.result().status


async def assert_ledger_follows_counters(gateway, engine, model, **fields):
    """The gateway must have KEYS and an empty ledger."""
    await gateway.wait_for_replicas("state", "serving")
    rng, before, outcomes = random.Random(SEED), counters(engine), Counter()

    async def agrees():
        return (await gateway.used())[1:] == [*counter_deltas(before, engine), 0, 0]

    for number in range(REQUESTS):
        path, key = PATHS[number % len(PATHS)], rng.choice(list(KEYS))
        body = random_request(rng, path, model) | fields
        if rng.random() < 0.35:
            body |= {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 1000}
            body |= {} if path == "/v1/messages" else {"ignore_eos": True}
            outcomes[await disconnect_early(gateway.post(body, path, key=key), engine, rng)] += 1
        else:
            outcomes[(await gateway.post(body, path, key=key)).status] += 1
        await gateway.wait_for_replicas("load", 0)
        with contextlib.suppress(AssertionError):
            await until(agrees, 10)
        assert await agrees(), (number, path, body, await gateway.used(), counter_deltas(before, engine))
    print(f"\n{dict(outcomes)}: the ledger has {await gateway.used()}, and vLLM {counter_deltas(before, engine)}")
    assert outcomes.keys() <= {200, 400, "left"}
    assert outcomes[200] > REQUESTS / 3
    assert outcomes["left"] > REQUESTS / 10
