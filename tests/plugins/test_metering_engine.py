"""The metering plugin in a real engine, compared with vLLM's own counters. METERED_URL selects a running engine."""

import json
import os
import secrets
import time

import pytest

from tests.plugins.metered_client import MeteredCall, metric

pytestmark = pytest.mark.slow

COUNTERS = ("prompt_tokens_total", "generation_tokens_total", "prompt_tokens_cached_total")
HELLO = [{"role": "user", "content": "Count from one to a thousand."}]
COMPLETIONS, CHAT, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("completions", "chat/completions", "responses", "messages")
)
ENDLESS = {"max_tokens": 1500, "ignore_eos": True}
ENDLESS_RESPONSE = {"input": "Count.", "max_output_tokens": 1500, "ignore_eos": True}


@pytest.fixture
def url(request):
    return os.environ.get("METERED_URL") or request.getfixturevalue("demo_engines")(1)[0].ready().url


@pytest.fixture
def counted(url):
    """Returns a function that waits until the engine is idle, and gives vLLM's counts since the test began."""
    before = [metric(url, name) for name in COUNTERS]

    def since():
        deadline = time.monotonic() + 15  # far less than an endless request takes
        while metric(url, "num_requests_running"):
            assert time.monotonic() < deadline, "The request is still running."
            time.sleep(0.05)
        return tuple(metric(url, name) - start for name, start in zip(COUNTERS, before, strict=True))

    return since


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["One", "Two and " * 30], "n": 3, "max_tokens": 3}),
        (COMPLETIONS, {"prompt": "One", "n": 2, "use_beam_search": True, "max_tokens": 3}),
        (COMPLETIONS, {"prompt": "1, 2, 3, 4", "temperature": 0, "stop": "6", "stream": 1, "max_tokens": 20}),
        (CHAT, {"messages": HELLO, "n": 2, "max_tokens": 3, "stream": True}),
        (MESSAGES, {"messages": HELLO, "max_tokens": 3}),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 3}),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 3, "background": True}),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 3, "background": True, "stream": True}),
    ],
)
def test_the_counts_are_vllms_own(url, counted, path, body):
    call = MeteredCall(url, path, body).read()
    assert call.status == 200
    counts = call.counts()
    assert counts == counted()
    assert counts[1] > 0
    unfinished = body.get("stream") or body.get("background")
    assert call.headers["x-patchbay-usage"] == (None if unfinished else ",".join(map(str, counts)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["One", "Two"], "n": 2} | ENDLESS),
        (COMPLETIONS, {"prompt": "One", "stream": True, "stream_interval": 10_000} | ENDLESS),
        (COMPLETIONS, {"prompt": "One", "n": 2, "use_beam_search": True} | ENDLESS),
        (CHAT, {"messages": HELLO, "n": 2, "stream": True} | ENDLESS),
        ("/invocations", {"messages": HELLO} | ENDLESS),
        (RESPONSES, ENDLESS_RESPONSE),
        (RESPONSES, ENDLESS_RESPONSE | {"stream": True}),
    ],
)
def test_an_abandoned_request_is_aborted_and_counted(url, counted, path, body):
    call = MeteredCall(url, path, body)
    call.wait_for_output()
    call.connection.close()
    counts = call.counts()
    assert counts == counted()
    assert counts[1] < 1000


@pytest.mark.parametrize("stream", [False, True])
def test_a_background_response_is_final_only_when_cancelled(url, counted, stream):
    name = f"resp_{secrets.token_hex(8)}"
    call = MeteredCall(url, RESPONSES, ENDLESS_RESPONSE | {"background": True, "stream": stream, "request_id": name})
    call.wait_for_output()
    call.connection.close()
    assert not call.usage(0.3)["final"]
    assert MeteredCall(url, f"{RESPONSES}/{name}/cancel", {}).json()["id"] == name
    assert call.counts() == counted()


@pytest.mark.parametrize(
    ("body", "limit", "outputs"),
    [
        ({"prompt": [5] * 10, "min_tokens": 100} | ENDLESS, 14, [4]),
        ({"prompt": [5] * 10, "n": 3} | ENDLESS, 41, [3, 3, 3]),
        ({"prompt": [[5], [5] * 40, [5] * 4]} | ENDLESS, 54, [3, 3, 3]),
        ({"prompt": [[5] * 40, [5]], "max_tokens": 2, "ignore_eos": True}, 45, [2, 2]),
        ({"prompt": [5], "ignore_eos": True}, 1000, [16]),
    ],
)
def test_output_is_shared_evenly_within_the_limit(url, counted, body, limit, outputs):
    call = MeteredCall(url, COMPLETIONS, body | {"return_token_ids": True}, token_limit=limit)
    assert [len(choice["token_ids"]) for choice in call.json()["choices"]] == outputs
    assert sum(counted()[:2]) <= limit


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [5] * 20, "stream": True}),
        (COMPLETIONS, {"prompt": [5] * 4, "n": 5}),
        (COMPLETIONS, {"prompt": [[5] * 12, [5] * 12]}),
        (COMPLETIONS, {"prompt": [5] * 4, "n": 2, "use_beam_search": True} | ENDLESS),
        (CHAT, {"messages": HELLO, "stream": True}),
        (MESSAGES, {"messages": HELLO, "max_tokens": 3, "stream": True}),
        (RESPONSES, {"input": "Hello", "stream": True}),
        (RESPONSES, {"input": "Hello", "background": True}),
    ],
)
def test_prompts_past_the_limit_get_429(url, counted, path, body):
    call = MeteredCall(url, path, body, token_limit=20)
    assert (call.json()["error"]["code"], call.status) == ("budget_exceeded", 429)
    assert call.headers["x-patchbay-usage"] == ",".join(map(str, call.counts()))
    assert call.counts() == counted()
    assert sum(call.counts()[:2]) <= 20


def test_a_started_stream_ends_with_a_budget_error_event(url):
    call = MeteredCall(url, COMPLETIONS, {"prompt": [5] * 4, "n": 5, "stream": True}, token_limit=20).read()
    error, done = (event.removeprefix("data: ") for event in call.text.strip().split("\n\n"))
    assert (json.loads(error)["error"]["code"], done) == ("budget_exceeded", "[DONE]")


def test_counting_a_prompt_is_not_limited(url):
    call = MeteredCall(url, "/v1/messages/count_tokens", {"messages": HELLO}, token_limit=1)
    assert call.json()["input_tokens"] > 1
    assert call.counts() == (0, 0, 0)


def test_the_prefix_cache_is_shared_only_within_a_scope_and_a_salt(url):
    prompt = secrets.token_hex(8) + " and so on" * 50

    def cached(salt=None, **scope):
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
        return MeteredCall(url, COMPLETIONS, body, **scope).read().counts()[2] > 0

    assert [cached(cache_scope="a"), cached(cache_scope="a"), cached(cache_scope="b")] == [False, True, False]
    assert [cached(), cached("a")] == [False, False]
    assert [cached("s", cache_scope=scope) for scope in "aab"] == [False, True, False]


def test_a_scoped_request_keeps_to_its_schema(url):
    body = {"prompt": "Two and two are", "structured_outputs": {"json": {"enum": [7]}}}
    assert [MeteredCall(url, COMPLETIONS, body, cache_scope=scope).json()["choices"][0]["text"] for scope in "ab"] == [
        "7"
    ] * 2


def test_a_request_whose_body_never_comes_is_final_at_zero(url):
    call = MeteredCall(url, "/health").read()
    call.id = secrets.token_hex(8)
    assert call.usage(0.05)["error"]["code"] == "unknown_usage_id"
    headers = {"x-patchbay-usage-id": call.id, "content-length": "100", "content-type": "application/json"}
    headers["authorization"] = f"Bearer {os.environ.get('VLLM_API_KEY')}"
    call.connection.request("POST", COMPLETIONS, headers=headers)
    assert call.usage(0.5)["final"] is False
    call.connection.close()
    assert call.counts() == (0, 0, 0)
