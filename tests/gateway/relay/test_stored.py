"""Stored responses, which live in the memory of one replica."""

from tests.gateway.fake_engine import answers, hangs
from tests.gateway.harness import model

RESPONSES = "/v1/responses"


def follow_up(number=0, previous="resp_1"):
    return {"model": "m", "input": f"And {number}?", "previous_response_id": previous}


async def test_any_gateway_process_reaches_the_owner(serve, engine, twin):
    twin.pages[f"{RESPONSES}/resp_1"] = answers(200, b"{}")
    for gateway in [await serve(model(engine, twin, stored_responses=True)) for _ in range(2)]:
        for number in range(8):
            await gateway.post(follow_up(number), RESPONSES)
        await gateway.get(f"{RESPONSES}/resp_1?stream=true")
        await gateway.post(None, f"{RESPONSES}/resp_1/cancel")
    expected = [*[RESPONSES] * 8, f"{RESPONSES}/resp_1?stream=true", f"{RESPONSES}/resp_1/cancel"]
    assert ([got.target for got in twin.received], engine.received) == (expected * 2, [])


async def test_a_missing_response_is_told_from_a_silent_owner(serve, engine, twin):
    gateway = await serve(model(engine, twin, stored_responses=True), checks={"health-timeout": 1})
    engine.pages["/v1/responses/../../health"] = answers(200, b"{}")
    for previous in ("resp_1", "../../health", "a b\r\nx: y"):
        assert (await gateway.post(follow_up(previous=previous), RESPONSES)).error["code"] == "response_not_found"
    twin.pages[f"{RESPONSES}/resp_1"] = hangs
    assert (await gateway.post(follow_up(), RESPONSES)).status == 503


async def test_a_key_cannot_read_the_responses_of_a_model_it_may_not_use(serve, engine, twin):
    twin.pages[f"{RESPONSES}/resp_1"] = answers(200, b"{}")
    models = {"m": model(engine, stored_responses=True), "secret": model(twin, stored_responses=True)}
    gateway = await serve(models=models, keys={"a": {"key": "a", "models": "m"}, "b": "b"})
    assert [(await gateway.get(f"{RESPONSES}/resp_1", key=key)).status for key in "ab"] == [404, 200]


async def test_storage_is_opt_in(gateway, engine):
    for body in (follow_up(), {"model": "m", "input": "Hi", "background": True}):
        answer = await gateway.post(body, RESPONSES)
        assert (answer.status, answer.error["code"]) == (400, "responses_not_stored")
    assert (await gateway.get(f"{RESPONSES}/resp_1")).status == 404
    assert engine.received == []
    assert (await gateway.post(follow_up(previous=None) | {"store": True}, RESPONSES)).status == 200
