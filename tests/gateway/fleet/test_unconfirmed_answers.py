"""The guard with prompts that no checkpoint has been seen to pass, which is the default on a GPU."""

import asyncio
import itertools

import pytest
from aiohttp import web
from typer.testing import CliRunner

from serving.auto_recipe.families import inherited_settings
from serving.catalog.gpus import find_gpu
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.cli.app import build_app
from tests.gateway.fake_engine import hangs, responds, says
from tests.gateway.fleet.test_drift import FILE, scores
from tests.gateway.harness import PARIS, chat, model, until

FAST_GUARD = {"guard-interval": 0.1}
GEMMA = {"recipe": "gemma-4"}
RIGHT = {"France": "Paris", "17 + 25": "42", "planet": "Jupiter"}
NONSENSE = "banana ist the of zug"


def knows(*topics):
    async def handler(request):
        text = await request.text()
        return await says(next((RIGHT[topic] for topic in topics if topic in text), NONSENSE))(request)

    return handler


def thinks(tokens, context=10**6, then=None):
    async def handler(request):
        limit = (await request.json())["max_tokens"] or context
        if limit > context:
            return web.Response(status=400)
        if limit > tokens:
            return await (then or knows(*RIGHT))(request)
        return web.json_response({"choices": [{"message": {"reasoning": "Let me see"}, "finish_reason": "length"}]})

    return handler


def base_model(text):
    async def handler(request):
        if "chat" in request.path:
            return web.json_response({"error": {"message": "you must provide a chat template"}}, status=400)
        return web.json_response({"choices": [{"text": text}]})

    return handler


async def test_every_shipped_or_generated_recipe_quarantines_an_always_wrong_replica(serve, engine):
    engine.probe = says(NONSENSE)
    models = {name: model(engine, recipe=name) for name in shipped_recipe_names()}
    for name, family in {"of-a-family": load_recipe("llama-4"), "of-none": None}.items():
        models[name] = model(
            engine, **{"known-answers": inherited_settings(family, {}, find_gpu("h200"), 1)["known-answers"]}
        )
    gateway = await serve(models=models)
    await gateway.wait_for_replicas("state", *["quarantined"] * len(models))
    assert {(await gateway.post(chat() | {"model": name})).status for name in models} == {503}
    assert engine.received == []


async def test_the_operator_is_told_why_and_what_to_do(serve, engine):
    engine.probe = says(NONSENSE)
    gateway = await serve(model(engine, **GEMMA))
    await until(lambda: "quarantined" in gateway.log)
    shown = await asyncio.to_thread(CliRunner().invoke, build_app(), ["status", "--url", gateway.url])
    for text in (shown.output, gateway.logged("replica")[-1]["problem"]):
        assert all(part in text for part in ("capital of France", NONSENSE, "guard: warn"))


@pytest.mark.parametrize(("status", "advice"), [(401, "`engine-key`"), (403, "`engine-key`"), (404, "model's name")])
async def test_a_rejected_key_or_model_name_is_not_blamed_on_the_checkpoint(serve, engine, status, advice):
    engine.probe = responds(status, b"{}")
    gateway = await serve(model(engine, **{"known-answers": PARIS}))
    await until(lambda: "quarantined" in gateway.log)
    assert advice in (problem := gateway.logged("replica")[-1]["problem"])
    assert "guard: warn" not in problem


async def test_the_majority_decides(serve, engine):
    gateway = await serve(model(engine, **GEMMA), checks=FAST_GUARD)
    for one, two in zip(RIGHT, itertools.combinations(RIGHT, 2), strict=True):
        engine.probe = knows(*two)
        await gateway.wait_for_replicas("state", "serving")
        engine.probe = knows(one)
        await gateway.wait_for_replicas("state", "quarantined")


async def test_one_odd_answer_from_a_busy_replica_is_no_majority(serve, engine):
    async def busy_after_the_first(request):
        return await (says(NONSENSE) if "France" in await request.text() else responds(503, b"{}"))(request)

    engine.probe = knows("17 + 25", "planet")
    gateway = await serve(model(engine, **GEMMA), checks=FAST_GUARD)
    await gateway.wait_for_replicas("state", "serving")
    engine.probe = busy_after_the_first
    await gateway.wait_for_metric(await gateway.metric("guard_checks_total") + 2, "guard_checks_total")
    assert await gateway.replicas("state") == ["serving"]


async def test_one_wrong_answer_is_enough_once_a_replica_has_passed(serve, engine, second_engine):
    engine.probe, second_engine.probe = knows("France", "planet"), says("!" * 16)
    gateway = await serve(model(engine, second_engine, **GEMMA), checks=FAST_GUARD)
    await gateway.wait_for_replicas("state", "serving", "quarantined")
    second_engine.probe = knows(*RIGHT)
    await gateway.wait_for_replicas("state", "quarantined", "serving")
    await second_engine.kill()
    await gateway.wait_for_replicas("state", "quarantined", "down")


@pytest.mark.parametrize(
    ("probe", "outcome", "state"),
    [
        pytest.param(thinks(900), "passed", "serving", id="thinks at length"),
        pytest.param(thinks(900, context=1024), "passed", "serving", id="thinks in a short context"),
        pytest.param(thinks(10**5), "wrong", "quarantined", id="never stops thinking"),
        pytest.param(thinks(900, then=hangs), "inconclusive", "checking", id="misses and then times out"),
        pytest.param(hangs, "inconclusive", "serving", id="only times out"),
        pytest.param(base_model(" Paris, 42, Jupiter"), "passed", "serving", id="sound base model"),
        pytest.param(base_model(NONSENSE), "wrong", "quarantined", id="broken base model"),
        pytest.param(responds(404, b"{}"), "wrong", "serving", id="embedding model"),
        pytest.param(responds(500, b"{}"), "wrong", "quarantined", id="server errors"),
        pytest.param(responds(200, b"<html>"), "wrong", "quarantined", id="not JSON"),
    ],
)
async def test_other_kinds_of_model_and_of_failure(serve, engine, probe, outcome, state):
    engine.probe = probe
    gateway = await serve(model(engine, **GEMMA), checks=FAST_GUARD | {"guard-timeout": 0.5})
    await gateway.wait_for_metric(1, "guard_checks_total", outcome=outcome)
    assert await gateway.replicas("state") == [state]


@pytest.mark.parametrize(
    ("probe", "state"), [(responds(400, b"{}"), "quarantined"), (responds(503, b"{}"), "checking")]
)
async def test_a_restart_without_a_right_answer_does_not_clear_a_replica(serve, engine, probe, state):
    engine.probe = says(NONSENSE)
    gateway = await serve(model(engine, **GEMMA), checks=FAST_GUARD)
    await gateway.wait_for_replicas("state", "quarantined")
    await engine.kill()
    await gateway.wait_for_replicas("state", "down")
    engine.probe = probe
    await engine.start()
    await gateway.wait_for_metric(await gateway.metric("guard_checks_total") + 2, "guard_checks_total")
    assert await gateway.replicas("state") == [state]


@pytest.mark.parametrize("error", [0, 1, None], ids=["matches", "drifts", "cannot score"])
async def test_an_unconfirmed_reference_does_not_hide_wrong_answers(serve, engine, error):
    def replica(chats, scoring):
        return lambda request: (chats if "chat" in request.path else scoring)(request)

    engine.probe = replica(knows("France", "planet"), scores(1))
    gateway = await serve(model(engine, **GEMMA, reference=str(FILE), reference_confirmed=False), checks=FAST_GUARD)
    await gateway.wait_for_replicas("state", "serving")
    engine.probe = replica(says(NONSENSE), scores(error))
    await gateway.wait_for_replicas("state", "quarantined")
