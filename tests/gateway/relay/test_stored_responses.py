"""Stored responses, which live in the memory of one replica."""

import json

from tests.gateway.fake_engine import hangs, reports_usage, responds
from tests.gateway.harness import model

RESPONSES = "/v1/responses"


def follow_up(number=0, previous="resp_1"):
    return {"model": "m", "input": f"And {number}?", "previous_response_id": previous}


async def test_any_gateway_process_reaches_the_owner(serve, engine, second_engine):
    second_engine.pages[f"{RESPONSES}/resp_1"] = responds(200, b"{}")
    for gateway in [await serve(model(engine, second_engine, stored_responses=True)) for _ in range(2)]:
        for number in range(8):
            await gateway.post(follow_up(number), RESPONSES)
        await gateway.get(f"{RESPONSES}/resp_1?stream=true")
        await gateway.post(None, f"{RESPONSES}/resp_1/cancel")
    expected = [*[RESPONSES] * 8, f"{RESPONSES}/resp_1?stream=true", f"{RESPONSES}/resp_1/cancel"]
    assert ([got.target for got in second_engine.received], engine.received) == (expected * 2, [])


async def test_a_missing_response_is_404_and_an_unresponsive_owner_503(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine, stored_responses=True), checks={"health-timeout": 1})
    engine.pages["/v1/responses/../../health"] = responds(200, b"{}")
    for previous in ("resp_1", "../../health", "a b\r\nx: y"):
        assert (await gateway.post(follow_up(previous=previous), RESPONSES)).error["code"] == "response_not_found"
    second_engine.pages[f"{RESPONSES}/resp_1"] = hangs
    assert (await gateway.post(follow_up(), RESPONSES)).status == 503


async def test_only_the_key_that_made_a_response_reaches_it_from_any_gateway_process(serve, engine):
    keys = {name: {"key": name, "cache-group": "team"} for name in "ab"}
    first, second = [await serve(model(engine, stored_responses=True), keys=keys) for _ in range(2)]
    await first.post({"input": "Hi", "request_id": "resp_chosen"}, RESPONSES, key="a")
    made = json.loads(engine.received[0].body)["request_id"]
    engine.pages[f"{RESPONSES}/{made}"] = responds(200, b"{}")
    for key, status in (("b", 404), ("a", 200)):
        assert (await second.get(f"{RESPONSES}/{made}", key=key)).status == status
        assert (await second.post(None, f"{RESPONSES}/{made}/cancel", key=key)).status == status
        assert (await second.post(follow_up(previous=made), RESPONSES, key=key)).status == status
    await second.post({"input": "Overwritten", "request_id": made}, RESPONSES, key="b")
    assert json.loads(engine.received[-1].body)["request_id"] not in (made, "resp_chosen")
    assert len(engine.received) == 5


async def test_an_id_that_the_engine_chose_belongs_to_its_key_and_its_model(serve, engine, second_engine):
    second_engine.handler = second_engine.pages[f"{RESPONSES}/resp_1"] = responds(200, b'{"id": "resp_1"}')
    models = {"m": model(engine, stored_responses=True), "secret": model(second_engine, stored_responses=True)}
    gateway = await serve(models=models, keys={"a": "a", "b": "b"})
    await gateway.post({"model": "secret", "input": "Hi"}, RESPONSES, key="b")
    assert [(await gateway.get(f"{RESPONSES}/resp_1", key=key)).status for key in "ab"] == [404, 200]
    async with gateway.reloading():
        gateway.write_config(models, keys={"b": {"key": "b", "models": "m"}})
    assert (await gateway.get(f"{RESPONSES}/resp_1", key="b")).status == 404


async def test_storage_on_stock_vllm_is_opt_in(gateway, engine):
    for body in (follow_up(), {"model": "m", "input": "Hi", "background": True}):
        response = await gateway.post(body, RESPONSES)
        assert (response.status, response.error["code"]) == (400, "responses_not_stored")
    assert (await gateway.get(f"{RESPONSES}/resp_1")).status == 404
    assert engine.received == []
    assert (await gateway.post(follow_up(previous=None) | {"store": True}, RESPONSES)).status == 200


async def test_a_patchbay_engine_stores_by_default_under_each_keys_own_name(serve, engine):
    engine.meter(reports_usage(1, 1))
    gateway = await serve(model(engine), keys={name: {"key": name, "cache-group": "team"} for name in "ab"})
    for key in "ab":
        await gateway.post({"input": "Hi"}, RESPONSES, key=key, headers={"x-patchbay-owner": "forged"})
    made = json.loads(engine.received[0].body)["request_id"]
    engine.pages[f"{RESPONSES}/{made}"] = responds(200, b"{}")
    assert [(await gateway.post(follow_up(previous=made), RESPONSES, key=key)).status for key in "ba"] == [404, 200]
    first, second, third = [got.headers["x-patchbay-owner"] for got in engine.received]
    assert first == third != second
    background = await gateway.post({"input": "Hi", "background": True}, RESPONSES, key="a")
    assert background.error["code"] == "responses_not_stored"


async def test_storage_can_be_switched_off(serve, engine):
    engine.meter(reports_usage(1, 1))
    gateway = await serve(model(engine, stored_responses=False))
    await gateway.post({"input": "Hi", "store": True}, RESPONSES)
    assert json.loads(engine.received[0].body)["store"] is False
    assert (await gateway.post(follow_up(), RESPONSES)).error["code"] == "responses_not_stored"
