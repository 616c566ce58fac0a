"""`wait`: requests for a model that has no replica in service."""

import asyncio
import json

import pytest

from tests.gateway.fake_engine import responds, says
from tests.gateway.harness import PARIS, chat, model


@pytest.mark.parametrize(("named", "sent"), [("m", "m"), ("default", "m"), ("sql", "sql"), ("listed", "listed")])
async def test_a_request_waits_for_a_scale_from_zero_and_keeps_an_adapters_name(serve, engine, named, sent):
    engine.pages["/v1/models"] = responds(200, json.dumps({"data": [{"id": "m"}, {"id": "listed"}]}).encode())
    names = {"aliases": ["default", "listed"], "adapters": ["sql"]}
    gateway = await serve({"replicas": f"dns+http://m.test:{engine.port}", "wait": 30, **names})
    assert (await gateway.get("/ready")).status == 200
    assert [entry["id"] for entry in (await gateway.get("/v1/models")).json["data"]] == ["m", "sql"]
    request = asyncio.create_task(gateway.post(chat(model=named)))
    await gateway.wait_for_metric(1, "queued_requests")
    (gateway.folder / "m.test").write_text("127.0.0.1")
    assert (await request).status == 200
    assert json.loads(engine.received[0].body)["model"] == sent


async def test_the_wait_has_its_own_limit_and_then_a_fallback_answers(serve, engine, second_engine):
    await engine.kill()
    models = {"m": model(engine, wait=0.3), "n": model(engine, wait=0.3, fallbacks=["o"]), "o": model(second_engine)}
    gateway = await serve(models=models, timeouts={"queue": 60})
    async with asyncio.timeout(30):
        assert (await gateway.post(chat())).error["code"] == "model_unavailable"
        assert (await gateway.post(chat(model="n"))).status == 200
    assert await gateway.metric("queued_requests") == 0


async def test_nothing_waits_for_a_quarantined_model(serve, engine):
    engine.probe = says("Lyon")
    gateway = await serve(model(engine, wait=3600, **{"known-answers": PARIS}))
    await gateway.wait_for_replicas("state", "quarantined")
    assert "quarantined" in (await gateway.post(chat())).error["message"]


async def test_a_request_that_crashes_its_engine_does_so_only_twice(serve, engine):
    async def restart():
        await engine.kill()
        await gateway.wait_for_replicas("state", "down")
        await engine.start()

    async def crash(_):
        restarts.append(asyncio.create_task(restart()))
        await asyncio.Event().wait()

    restarts, engine.handler = [], crash
    gateway = await serve(model(engine, wait=30))
    assert (await gateway.post(chat())).error["code"] == "request_contained"
    await asyncio.gather(*restarts)
    assert len(engine.received) == 2
