"""What the gateway's own routes show to each key."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.cli.commands.status import print_status
from serving.gateway.throttle import Throttle
from tests.gateway.fake_engine import responds, says
from tests.gateway.harness import PARIS, chat, model, until

KEYS = {
    "the-boss": {"key": "sk-boss", "admin": True},
    "the-lawyer": "sk-lawyer",
    "the-intern": {"key": "sk-intern", "models": ["m"]},
}


def lists(*entries):
    return responds(200, json.dumps({"data": entries}).encode())


def samples(response):
    families = text_string_to_metric_families(response.body.decode())
    return [sample for family in families for sample in family.samples if sample.name.startswith("patchbay_")]


def shape(value):
    if isinstance(value, dict):
        return {name: shape(each) for name, each in value.items() if name not in ("aliases", "unresolved")}
    return [shape(each) for each in value] if isinstance(value, list) else type(value)


async def test_only_an_admin_sees_other_keys_addresses_transcripts_and_causes(serve, engine, second_engine, capsys):
    second_engine.probe = says("A private transcript")
    replicas = [engine.url, second_engine.url, "http://absent.test:8000", "dns+http://nowhere.test:8000"]
    models = {
        "m": {"replicas": replicas, "known_answers": PARIS, "aliases": ["default", "/srv/weights"]},
        "hidden-model": {"replicas": [], "fallbacks": ["m"]},
    }
    gateway = await serve(models=models, keys=KEYS, key="sk-boss")
    await gateway.wait_for_replicas("state", "serving", "quarantined", "down")
    for key, name in (("sk-lawyer", "hidden-model"), ("sk-lawyer", "m"), ("sk-intern", "m")):
        assert (await gateway.post(chat(model=name), key=key)).status == 200
    async with gateway.reloading():
        gateway.write_config(models, keys=KEYS, mistyped=1)

    async def seen_by(key):
        paths = (
            "/status",
            "/metrics",
            "/v1/models",
            "/v1/models/absent",
            "/status?drafted=absent",
            "/usage?by=key,model",
        )
        return "".join([(await gateway.get(path, key=key)).body.decode() for path in paths])

    private = ["the-boss", "127.0.0.1", ".test", "transcript", "France", "/srv", str(gateway.folder)]
    await gateway.post(chat())
    for key, hidden in (
        ("sk-boss", []),
        ("sk-lawyer", [*private, "the-intern"]),
        ("sk-intern", [*private, "the-lawyer", "hidden-model"]),
        (None, [*private, "the-lawyer", "the-intern"]),
    ):
        seen = await seen_by(key)
        assert [word for word in hidden if word in seen] == []
        if key == "sk-boss":
            assert [word for word in [*private, "the-intern", "the-lawyer", "hidden-model"] if word not in seen] == []

    full, brief = [(await gateway.get("/status", key=key)).json for key in ("sk-boss", "sk-lawyer")]
    assert shape(brief) == shape(full)
    assert [each["url"] for each in brief["models"][0]["replicas"]] == [
        each["name"] for each in full["models"][0]["replicas"]
    ]
    print_status(brief)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("m: ready", "known answers passed", "quarantined", "wrong: an admin key"))


async def test_other_scrapes_get_the_same_series_summed_over_keys(serve, engine):
    gateway = await serve(model(engine), keys=KEYS, environment={"PATCHBAY_METRICS_KEY": "scraper\n"})
    for key in ("sk-lawyer", "sk-intern", "sk-intern", "sk-wrong"):
        await gateway.post(chat(), key=key)
    by_key = samples(await gateway.get("/metrics", key="scraper"))
    assert {sample.labels["key"] for sample in by_key if "key" in sample.labels} == {"the-lawyer", "the-intern", ""}

    def totals(series):
        found = {}
        for name, labels, value, *_ in series:
            at = (name, *(each for each in labels.items() if each[0] not in ("key", "replica")))
            found[at] = found.get(at, 0) + value
        return {at: value for at, value in found.items() if at[0] != "patchbay_unsent_requests"}

    for key in (None, "sk-wrong", "sk-intern"):
        summed = samples(await gateway.get("/metrics", key=key))
        assert totals(summed) == totals(by_key)
        assert not any("key" in sample.labels for sample in summed)
    assert await gateway.metric("tokens_total", kind="completion") == 21

    async with gateway.reloading():
        gateway.write_config({"m": model(engine)}, keys=KEYS, protect_metrics=True)
        gateway.key = "scraper"
    assert [(await gateway.get("/metrics", key=key)).status for key in (None, "sk-wrong", "scraper")] == [401, 401, 200]
    assert (await gateway.get("/status")).status == (await gateway.post(chat())).status == 401


async def test_models_report_the_smallest_context_of_the_serving_replicas(serve, engine, second_engine, new_engine):
    silent = await new_engine()
    engine.pages["/v1/models"] = lists({"id": "m", "max_model_len": 4096}, {"id": "sql", "max_model_len": None})
    second_engine.pages["/v1/models"] = lists(
        {"id": "another", "max_model_len": 16}, {"id": "m", "max_model_len": 2048}
    )
    silent.pages["/v1/models"] = lists({"id": "m", "max_model_len": "long"})
    gateway = await serve(models={"m": model(engine, second_engine, silent, adapters="sql"), "unknown": model(silent)})
    await gateway.wait_for_replicas("state", *["serving"] * 4)

    async def lengths():
        return [entry["max_model_len"] for entry in (await gateway.get("/v1/models")).json["data"]]

    assert await lengths() == [2048, 2048, None]
    assert (await gateway.get("/v1/models/sql", headers={"anthropic-version": "1"})).json["max_input_tokens"] == 2048
    await second_engine.kill()
    await gateway.wait_for_replicas("state", "serving", "down", "serving", "serving")
    assert await lengths() == [4096, 4096, None]
    second_engine.pages["/v1/models"] = lists({"id": "m", "max_model_len": 1024})
    await second_engine.start()
    await gateway.wait_for_replicas("state", *["serving"] * 4)
    assert await lengths() == [1024, 1024, None]


async def test_the_engine_key_defaults_to_the_variable(serve, engine, second_engine):
    models = {"m": model(engine), "own": model(second_engine, engine_key="sk-own")}
    gateway = await serve(models=models, environment={"PATCHBAY_ENGINE_KEY": " sk-shared\n"})
    for name, backend, key in (("m", engine, "sk-shared"), ("own", second_engine, "sk-own")):
        await gateway.post(chat(model=name))
        assert backend.received[0].headers["authorization"] == f"Bearer {key}"


async def test_concurrent_spec_decode_queries_share_a_few_scrapes(gateway, engine):
    reads, release = [], asyncio.Event()

    async def page(request):
        reads.append(request)
        await release.wait()
        return await responds(200, b"vllm:spec_decode_num_draft_tokens_total 5.0\n")(request)

    engine.pages["/metrics"] = page
    flood = asyncio.gather(*(gateway.get("/status?drafted=m") for _ in range(50)))
    await until(lambda: reads)
    release.set()
    assert {response.json["drafted"]["proposed"] for response in await flood} == {5}
    assert len(reads) < 10


async def test_a_throttle_shares_results_and_failures_but_none_begun_before_the_call():
    throttle, started, release = Throttle(), [], asyncio.Event()

    async def compute():
        started.append(number := len(started) + 1)
        await release.wait()
        if number == 3:
            raise LookupError
        return number

    first = asyncio.create_task(throttle.run(compute))
    await until(lambda: started, pause=0)
    leaver, *later = [asyncio.create_task(throttle.run(compute)) for _ in range(100)]
    await asyncio.sleep(0)
    leaver.cancel()
    release.set()
    assert (await first, set(await asyncio.gather(*later))) == (1, {2})
    with pytest.raises(LookupError):
        await throttle.run(compute)
    assert await throttle.run(compute) == 4
