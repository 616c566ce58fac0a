"""A real engine's cached token counts reveal nothing across keys. `make bench-cache-timing` checks its latency."""

import asyncio
import random

import pytest

from tests.gateway.harness import CHAT, chat, model

pytestmark = pytest.mark.slow

KEYS = {
    "owner": {"key": "owner", "cache-group": "legal"},
    "peer": {"key": "peer", "cache-group": "legal"},
    "other": "other",
}
WORDS = ["we", "are", "buying", "the", "firm", "in", "March", "for", "cash", "and", "shares"]


def text_of(words):
    return " ".join(random.choices(WORDS, k=words))


@pytest.fixture
async def gateway(serve, demo_engines):
    demo = await asyncio.to_thread(demo_engines(1)[0].ready)
    gateway = await serve(models={"demo": model(demo)}, keys=KEYS, key="owner", checks={"health-timeout": 60})
    await gateway.wait_for_replicas("state", "serving")
    return gateway


async def cached_tokens(gateway, key, body, path):
    before = (await gateway.used(key=key))[2]
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    response = await gateway.post(body | {"model": "demo", limit: 1}, path, key=key)
    assert response.status == 200, response.body
    return (await gateway.used(key=key))[2] - before


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
async def test_only_a_keys_group_is_served_from_its_prefix_cache(gateway, path):
    text = text_of(70)
    body = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}.get(path, chat(text))
    await cached_tokens(gateway, "owner", body, path)
    assert await cached_tokens(gateway, "other", body, path) == 0
    assert await cached_tokens(gateway, "peer", body | {"cache_salt": "mine"}, path) == 0
    assert await cached_tokens(gateway, "peer", body, path) >= 64
