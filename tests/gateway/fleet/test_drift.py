"""The guard's drift check against a reference."""

import pytest
from aiohttp import web

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from tests.gateway.fake_engine import responds, says
from tests.gateway.harness import PARIS, model

FILE = load_recipe("demo").reference
RIGHT = {text.ids: text.exact.logprobs for text in load_reference(FILE).texts}
NAMED = {"known-answers": PARIS, "reference": str(FILE)}
FAST_GUARD = {"guard-interval": 0.1}


def scores(error):
    """A handler that answers Paris, and whose logprobs are `error` off the reference. With None, scoring fails."""

    def prompt_logprobs(ids):
        pairs = zip(ids[1:], RIGHT[tuple(ids)], strict=True)
        return [None, *({token: {"logprob": logprob - error}} for token, logprob in pairs)]

    async def handler(request):
        if "chat" in request.path:
            return await says("Paris, Tokyo")(request)
        if error is None:
            return web.Response(status=400)
        prompts = (await request.json())["prompt"]
        return web.json_response(
            {"choices": [{"index": n, "prompt_logprobs": prompt_logprobs(p)} for n, p in enumerate(prompts)]}
        )

    return handler


@pytest.mark.parametrize("settings", [NAMED, {"reference": str(FILE)}], ids=["with prompts", "alone"])
async def test_a_replica_that_drifts_is_quarantined_until_it_matches_again(serve, engine, settings):
    engine.probe = scores(0.04)
    gateway = await serve(models={"m": model(engine, **settings)}, checks=FAST_GUARD)
    await gateway.wait_for_replicas("state", "serving")
    engine.probe = scores(0.2)
    await gateway.wait_for_replicas("state", "quarantined")
    assert (await gateway.replicas("check"))[0]["said"].startswith("an error of 0.200; the limit is")
    engine.probe = scores(None)
    await gateway.wait_for_metric(await gateway.metric("guard_checks_total") + 3, "guard_checks_total")
    assert await gateway.replicas("state") == ["quarantined"]
    engine.probe = scores(0)
    await gateway.wait_for_replicas("state", "serving")


@pytest.mark.parametrize(("error", "status"), [(None, 400), (1e308, 200)])
async def test_an_engine_that_cannot_score_is_judged_on_its_answers(serve, engine, error, status):
    engine.probe = scores(error)
    gateway = await serve(models={"m": model(engine, **NAMED)}, checks=FAST_GUARD)
    await gateway.wait_for_metric(3, "guard_checks_total", outcome="passed")
    assert await gateway.replicas("state") == ["serving"]
    [warning] = gateway.logged("guard")
    assert f"no scores: HTTP {status}" in warning["said"]


async def test_a_check_with_no_prompts_and_no_scores_is_inconclusive(serve, engine):
    engine.probe = scores(None)
    gateway = await serve(models={"m": model(engine, reference=str(FILE))}, checks=FAST_GUARD)
    await gateway.wait_for_metric(2, "guard_checks_total", outcome="inconclusive")
    assert await gateway.replicas("state") == ["serving"]


async def test_a_shipped_reference_counts_only_beside_a_replica_that_matches_it(serve, engine, second_engine):
    engine.probe = second_engine.probe = scores(1)
    gateway = await serve(models={"m": model(engine, second_engine, recipe="demo")}, checks=FAST_GUARD)
    await gateway.wait_for_metric(4, "guard_checks_total", outcome="drifted")
    assert await gateway.replicas("state") == ["serving", "serving"]
    second_engine.probe = scores(0)
    await gateway.wait_for_replicas("state", "quarantined", "serving")


async def test_a_reference_can_be_switched_off(serve, engine):
    engine.probe = scores(1)
    gateway = await serve(models={"m": model(engine, recipe="demo", reference="off")}, checks=FAST_GUARD)
    await gateway.wait_for_metric(2, "guard_checks_total", outcome="passed")
    assert all("messages" in probe for probe in engine.probes)


async def test_speculative_decoding_counters_are_summed_for_a_caller_with_a_key(serve, engine, second_engine):
    page = (
        b'vllm:spec_decode_num_draft_tokens_total{e="0"} 50.0\nvllm:spec_decode_num_accepted_tokens_total{e="0"} 2.0\n'
    )
    engine.pages["/metrics"] = second_engine.pages["/metrics"] = responds(200, page)
    gateway = await serve(models={"m": model(engine, second_engine)}, keys={"a": "sk-a"}, key="sk-a")
    await gateway.wait_for_replicas("state", "serving", "serving")
    assert (await gateway.get("/status?drafted=m")).json["drafted"] == {"proposed": 100, "accepted": 4}
    assert (await gateway.get("/status?drafted=m", key=None)).status == 401
