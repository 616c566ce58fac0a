"""Each key has its own part of the engines' caches, unless it is in a group."""

import json

from tests.gateway.fake_engine import reports_usage
from tests.gateway.harness import CHAT, chat, model

KEYS = {"a": "a", "team": "team", **{name: {"key": name, "cache-group": "team"} for name in "bc"}}
IMAGE = [{"type": "image_url", "image_url": None, "uuid": "logo"}]


async def test_a_client_salt_cannot_reach_another_keys_cache_scope(serve, engine):
    gateway = await serve(model(engine), keys=KEYS)

    async def salt(key, path=CHAT, **fields):
        assert (await gateway.post(chat(**fields), path, key=key)).status == 200
        return json.loads(engine.received[-1].body)["cache_salt"]

    own = {key: await salt(key) for key in KEYS}
    assert own["b"] == own["c"]
    assert len(set(own.values())) == 3
    for path in ("/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/rerank"):
        assert await salt("a", path, cache_salt=None) == own["a"]
    narrowed = [await salt(key, cache_salt=given) for key in "ab" for given in (*own.values(), "\ud800") if given]
    assert len({*narrowed, *own.values()}) == 2 * 4 + 3
    assert await salt("b", cache_salt="x") == await salt("c", cache_salt="x")
    await gateway.post(b'{"cache_salt": "1", "cache\\u005fsalt": "%b"}' % own["b"].encode(), key="a")
    assert json.loads(engine.received[-1].body)["cache_salt"] == await salt("a", cache_salt=own["b"])


async def test_a_media_uuid_reaches_only_an_engine_that_scopes_it(serve, engine, second_engine):
    second_engine.meter(reports_usage(1, 1))
    gateway = await serve(models={"stock": model(engine), "metered": model(second_engine)}, keys=KEYS)
    rejected = await gateway.post(chat(IMAGE, "stock"), key="a")
    assert (rejected.status, "'uuid'" in rejected.error["message"], engine.received) == (400, True, [])
    assert (await gateway.post(chat('{"uuid": "1"}', "stock"), key="a")).status == 200
    for key in "abc":
        assert (await gateway.post(chat(IMAGE, "metered"), key=key)).status == 200
    first, second, third = [got.headers["x-patchbay-cache-scope"] for got in second_engine.received]
    assert first != second == third
    assert await gateway.replicas("load", key="a") == [0, 0]
