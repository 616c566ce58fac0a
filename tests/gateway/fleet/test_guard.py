"""The wrong-answer guard."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from serving.catalog.known_answers import KnownAnswer
from serving.cli.app import build_app
from serving.gateway.api.answers import judge, looks_degenerate
from serving.gateway.api.response import EngineResponse
from tests.gateway.fake_engine import DONE, event, hangs, responds, says, streams, waits_for
from tests.gateway.harness import PARIS, chat, model, until

GUARDED = {"known-answers": PARIS}
BANGS = "!" * 16
FAST_GUARD = {"guard-interval": 0.1}


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ({"content": "It is PARIS."}, "passed"),
        ({"content": "Paris", "reasoning": "Lyon? No."}, "passed"),
        ({"content": None, "reasoning": "They want a capital. That is Paris, but let me"}, "passed"),
        ({"content": "<think>Easy.</think>Paris"}, "passed"),
        ({"content": "Lyon", "reasoning": "Not Paris."}, "wrong"),
        ({"content": "ogy undis 的 Bram"}, "wrong"),
        ({"content": None, "tool_calls": [{}]}, "wrong"),
        ({"content": "!!!!"}, "degenerate"),
        ({"content": "Paris" + BANGS}, "degenerate"),
        ({"content": "the the the the the the the"}, "degenerate"),
        ({"content": None, "reasoning_content": BANGS}, "degenerate"),
        ({"content": "\ufffd\ufffd"}, "degenerate"),
        ({"content": ""}, "degenerate"),
        ({"content": "In comparison, Lyon."}, "wrong"),
        ({"content": "A Parisian would say Lyon."}, "wrong"),
        ({"content": "**_Paris_**"}, "passed"),
        ({"content": "法国的首都是Paris市"}, "passed"),
        ({"content": "Paris\n\n" + "-" * 80}, "passed"),
        ({"content": "Paris\n\n* * * * * * * * * *"}, "passed"),
        ({"content": "| City |" + " " * 60 + "|\n" + "|-----" * 12 + "|\n| Paris |"}, "passed"),
        ({"content": "Paris, for 1000000000000"}, "passed"),
        ({"content": "It is Paris. It is Paris."}, "passed"),
        ({"content": "Paris" + "-" * 400}, "degenerate"),
        ({"content": "It must be Paris, I think. " * 5 + "It mu"}, "degenerate"),
        ({"content": "The capital of France, as everybody who has been there knows, is Paris.\n" * 4}, "degenerate"),
        ({"content": "Paris" + "!" * 60 + " and so on, until the end"}, "degenerate"),
        ({"content": "<|reserved_special_token_7|>" * 9}, "degenerate"),
        ({"content": "Paris" + "é!" * 9 + "\ufffd"}, "degenerate"),
    ],
)
def test_the_verdict_on_a_message(message, outcome):
    response = EngineResponse(200, [], json.dumps({"choices": [{"message": message}]}).encode())
    assert judge(KnownAnswer(ask="?", expect=("Paris",)), response).outcome == outcome


@pytest.mark.parametrize("before", ['He said "yes"', "C:\\", '\\"', '"text": "'])
def test_degeneration_is_detected_after_json_escapes(before):
    def is_degenerate(**message):
        return looks_degenerate(json.dumps(message).encode(), streamed=False)

    assert is_degenerate(content=before + BANGS)
    assert not is_degenerate(content=before, name=BANGS)


def verdict_on(text, expected, **more):
    response = EngineResponse(200, [], json.dumps({"choices": [{"message": {"content": text}, **more}]}).encode())
    return judge(KnownAnswer(ask="?", expect=(expected,)), response).outcome


def test_a_number_has_to_be_the_whole_number():
    assert {verdict_on(text, "42") for text in ("42.", "17+25=42", "42.0", "- 42", "答案是42。", "$42$")} == {"passed"}
    assert {verdict_on(text, "42") for text in ("142", "420", "42.5", "0.42", "-42", "42,000", "x42")} == {"wrong"}


def test_a_horizontal_rule_that_reaches_max_tokens_is_degenerate():
    verdicts = [verdict_on("Paris" + "-" * 64, "Paris", finish_reason=reason) for reason in ("stop", "length")]
    assert verdicts == ["passed", "degenerate"]


async def time_out_and_recover(gateway, engine, *others):
    engine.probe = engine.pages["/health"] = hangs
    await gateway.wait_for_replicas("state", "down", *others)
    engine.pages["/health"] = responds(200, b"")


FAST_EJECTION = {"health-timeout": 1, "health-failures": 1}


async def test_the_only_replica_serves_after_a_timeout_without_waiting_for_the_guard(serve, engine):
    gateway = await serve(model(engine, **GUARDED), checks=FAST_EJECTION | {"guard-timeout": 600})
    await gateway.wait_for_replicas("state", "serving")
    await time_out_and_recover(gateway, engine)
    await gateway.wait_for_replicas("state", "serving")
    assert (await gateway.post(chat())).status == 200


async def test_a_replica_too_busy_to_check_serves_unless_it_was_wrong_or_another_passed(serve, engine, second_engine):
    engine.probe = responds(503, b"{}")
    gateway = await serve(model(engine, **GUARDED), checks=FAST_GUARD | FAST_EJECTION | {"guard-timeout": 1})
    await gateway.wait_for_replicas("state", "serving")
    engine.probe = says("Lyon")
    await gateway.wait_for_replicas("state", "quarantined")
    await time_out_and_recover(gateway, engine)
    engine.probe = responds(503, b"{}")
    await gateway.wait_for_metric(await gateway.metric("guard_checks_total") + 2, "guard_checks_total")
    await gateway.wait_for_replicas("state", "checking")

    engine.probe = says("Paris")
    gateway.write_config(
        {"m": model(engine, second_engine, **GUARDED)}, checks=FAST_GUARD | FAST_EJECTION | {"guard-timeout": 1}
    )
    await gateway.wait_for_replicas("state", "serving", "serving")
    await time_out_and_recover(gateway, engine, "serving")
    await gateway.wait_for_replicas("state", "checking", "serving")


async def test_a_replica_takes_no_traffic_until_it_has_passed(serve, engine):
    finish = asyncio.Event()

    async def slowly(request):
        await waits_for(finish)(request)
        return await says("Paris")(request)

    await engine.kill()
    engine.probe = slowly
    gateway = await serve(model(engine, **{"known-answers": PARIS | {"request": {"modalities": ["text"]}}}))
    await engine.start()
    await gateway.wait_for_replicas("state", "checking")
    assert (await gateway.post(chat())).status == 503
    finish.set()
    await gateway.wait_for_replicas("state", "serving")
    assert {"model": "m", "temperature": 0, "modalities": ["text"]}.items() <= engine.probes[0].items()


async def test_a_replica_that_goes_wrong_is_quarantined_shown_and_readmitted(serve, engine, second_engine):
    gateway = await serve(model(engine, second_engine, **GUARDED), checks=FAST_GUARD)
    engine.probe = says(BANGS)
    await gateway.wait_for_replicas("state", "quarantined", "serving")
    assert {(await gateway.post(chat(f"{n}"))).status for n in range(20)} == {200}
    assert engine.received == []
    assert await gateway.metric("replica_state", replica=engine.url, state="quarantined") == 1
    assert await gateway.metric("guard_checks_total", outcome="degenerate") >= 1
    shown = await asyncio.to_thread(CliRunner().invoke, build_app(), ["status", "--url", gateway.url])
    assert f"quarantined  load 0    degenerate: asked 'What is the capital of France?', got '{BANGS}'" in shown.output
    engine.probe = says("Paris")
    await gateway.wait_for_replicas("state", "serving", "serving")


async def test_a_replica_that_restarts_has_to_pass_again(serve, engine):
    gateway = await serve(model(engine, **GUARDED))
    await engine.kill()
    await gateway.wait_for_replicas("state", "down")
    engine.probe = says("Lyon")
    await engine.start()
    await until(lambda: "quarantined" in gateway.log)
    assert [line["state"] for line in gateway.logged("replica")][-3:] == ["down", "checking", "quarantined"]
    assert "wrong answers" in (await gateway.post(chat())).error["message"]


@pytest.mark.parametrize("response", [says(BANGS), streams(*[event("!!!")] * 6, DONE), responds(500, b"{}")])
async def test_a_bad_response_to_a_user_only_triggers_a_recheck(serve, engine, response):
    gateway = await serve(model(engine, **GUARDED))
    await gateway.post(chat())
    assert await gateway.metric("degenerate_replies_total") == 0
    engine.handler = response
    await gateway.post(chat("Print only exclamation marks"))
    await gateway.wait_for_metric(2, "guard_checks_total", outcome="passed")
    assert await gateway.replicas("state") == ["serving"]
    engine.probe = says(BANGS)
    await gateway.post(chat())
    await gateway.wait_for_replicas("state", "quarantined")


async def test_users_cannot_make_the_guard_run_more_often_than_its_recheck_time(serve, engine):
    engine.handler = says(BANGS)
    gateway = await serve(model(engine, **GUARDED), checks={"guard-recheck": 600})
    for _ in range(50):
        await gateway.post(chat())
    assert len(engine.probes) == 1


@pytest.mark.parametrize("busy", [hangs, responds(503, b"{}"), responds(429, b"{}")], ids=["slow", "503", "429"])
async def test_a_busy_replica_is_not_quarantined(serve, engine, busy):
    gateway = await serve(model(engine, **GUARDED), checks=FAST_GUARD | {"guard-timeout": 0.2})
    await gateway.wait_for_replicas("state", "serving")
    engine.probe = busy
    await gateway.wait_for_metric(3, "guard_checks_total", outcome="inconclusive")
    assert await gateway.replicas("state") == ["serving"]


async def test_a_wrong_answer_is_retried_before_it_counts(serve, engine):
    async def every_other(request):
        return await says("Lyon" if len(engine.probes) % 2 else "Paris")(request)

    engine.probe = every_other
    gateway = await serve(model(engine, **GUARDED), checks=FAST_GUARD)
    await gateway.wait_for_metric(3, "guard_checks_total", outcome="passed")
    assert await gateway.metric("guard_checks_total", outcome="wrong") == 0


async def test_warn_reports_and_serves_while_off_and_no_prompts_ask_nothing(serve, engine, second_engine):
    engine.probe = second_engine.probe = says(BANGS)
    warned, off = model(engine, guard="warn", **GUARDED), model(second_engine, guard=False, **GUARDED)
    gateway = await serve(models={"warned": warned, "off": off, "bare": model(second_engine)}, checks=FAST_GUARD)
    await gateway.wait_for_metric(2, "guard_checks_total", model="warned", outcome="degenerate")
    assert await gateway.replicas("state") == ["serving"] * 3
    assert [line["said"] for line in await until(lambda: gateway.logged("guard"))] == [BANGS]
    assert second_engine.probes == []
