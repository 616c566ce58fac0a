"""The chart's queries and alert rules under promtool, on the metrics of real gateways in front of fake engines."""

import asyncio
import json

import pytest
import yaml

from tests.deploy.chart.cluster import rendered
from tests.deploy.chart.prometheus import expect, extrapolated_series, queries, replayed_series, target_labels
from tests.gateway import conftest as gateway_fixtures
from tests.gateway.fake_engine import DONE, event, hangs, responds, says, streams
from tests.gateway.harness import PARIS, chat, until

pytestmark = pytest.mark.deploy

cleanup, new_port, new_engine = gateway_fixtures.cleanup, gateway_fixtures.new_port, gateway_fixtures.new_engine
engine, serve = gateway_fixtures.engine, gateway_fixtures.serve

VALUES = {
    "serviceMonitor": {"enabled": True},
    "prometheus": {"url": "http://prometheus"},
    "alerts": {"enabled": True, "firstTokenSeconds": "2.5"},
    "recipes": {
        "m": {"checkpoint": "a/m", "autoscaling": {"enabled": True}},
        "idle": {"checkpoint": "a/idle", "autoscaling": {"enabled": True, "minReplicas": 0}},
        "parked": {"checkpoint": "a/parked", "replicas": 0},
    },
}


@pytest.fixture(scope="module")
def namespace(cluster):
    return cluster.namespace()


@pytest.fixture(scope="module")
def manifests(namespace):
    return rendered(namespace, VALUES)


@pytest.fixture
def start(serve, engine, manifests, cleanup):
    """Start a gateway on the chart's models, of which `m` has an engine. Takes more settings for each."""

    async def started(m=None, idle=None, **settings):
        models = yaml.safe_load(manifests["ConfigMap", "site-config"]["data"]["_gateway.yaml"])["models"]
        for name, more in {"m": {"replicas": [engine.url]} | (m or {}), "idle": idle or {}, "parked": {}}.items():
            models[name] |= {"replicas": ["dns+http://nobody.test:8000"], "known-answers": PARIS} | more
        return await serve(models=models, keys={"team": "secret"}, key="secret", **settings)

    return started


@pytest.fixture
def send(cleanup):
    """Send requests that stay open, and wait until the gateway counts them."""

    async def sent(gateway, model, count):
        async def counted():
            return (
                sum([await gateway.metric(name, model=model) for name in ("queued_requests", "replica_load")]) == count
            )

        for _ in range(count):
            cleanup.callback(asyncio.create_task(gateway.post(chat(model=model))).cancel)
        await until(counted)

    return sent


async def scrape(gateway):
    """Scrape /metrics with no key, which exposes the fewest series."""
    return (await gateway.get("/metrics", key=None)).body.decode()


async def steady(gateway, labels):
    return extrapolated_series(now := await scrape(gateway), now, labels)


async def test_load_sums_queued_and_in_flight_requests_over_the_releases_gateways(
    namespace, manifests, start, send, engine, tmp_path
):
    engine.handler, series = hangs, {}
    for count, labels in [(5, {}), (1, {"pod": "b"}), (7, {"release": "other"})]:
        gateway = await start(m={"replica-concurrency": 2}, timeouts={"queue": 600})
        await send(gateway, "m", count)
        series |= await steady(gateway, target_labels(namespace, **labels))
    busy, idle = (queries(manifests["ScaledObject", f"site-{name}"]) for name in ("m", "idle"))
    expect(tmp_path, series, [(busy["load"], 5, {"{}": 6}), *((query, 5, {"{}": 0}) for query in idle.values())])


@pytest.mark.parametrize(
    ("settings", "status"),
    [({"wait": 0}, 503), ({"wait": 0, "fallbacks": ["m"]}, 200), (None, 200)],
    ids=["rejected", "fallen back", "answered"],
)
async def test_a_request_between_two_scrapes_counts_as_use_and_a_missed_scrape_does_not(
    namespace, manifests, start, engine, tmp_path, settings, status
):
    gateway = await start(idle=settings or {"replicas": [engine.url]})
    scrapes = 3 * [await scrape(gateway)]
    for number in (1, 2):
        assert (await gateway.post(chat(model="idle"))).status == status
        await gateway.wait_for_metric(number, "requests_total")
        scrapes += 5 * [await scrape(gateway)]
    scrapes += [None, *4 * scrapes[-1:], None, None, None]
    load, in_use = queries(manifests["ScaledObject", "site-idle"]).values()
    used = {2: 0, 3: 1, 7: 0, 8: 1, 12: 0, 14: 0, 15: 0, 16: 0}
    results = [(in_use, minute, {"{}": value}) for minute, value in used.items()]
    # With no gateway there is no result, on which KEDA changes nothing.
    results += [(load, 3, {"{}": 0}), (load, 20, {}), (in_use, 20, {})]
    expect(tmp_path, replayed_series(scrapes, target_labels(namespace)), results)


@pytest.fixture
def fires(namespace, manifests, tmp_path):
    """Check that exactly these alerts fire, each for its model, if the gateway's activity since `before` continues."""

    async def check(gateway, before=None, /, labels=None, **alerts):
        after = await scrape(gateway)
        series = extrapolated_series(before or after, after, labels or target_labels(namespace))
        firing = 'count by (alertname, model) (ALERTS{alertstate="firing"})'
        models = {name: f', model="{model}"' if model else "" for name, model in alerts.items()}
        expected = {f'{{alertname="Patchbay{name}"{model}}}': 1 for name, model in models.items()}
        rules = manifests["PrometheusRule", "site-gateway"]["spec"]
        expect(tmp_path, series, [(firing, 4, {}), (firing, 20, expected)], rules)

    return check


async def test_nothing_fires_for_quick_answers_rare_errors_and_models_at_zero(start, engine, fires):
    gateway = await start()
    before = await scrape(gateway)
    engine.handler = streams(event("Hello"), DONE)
    await asyncio.gather(*(gateway.post(chat(stream=True)) for _ in range(30)))
    for status in (500, 400, 400, 400):
        engine.handler = responds(status, b"{}")
        await gateway.post(chat())
    await gateway.wait_for_metric(34, "requests_total")
    await fires(gateway, before)


async def test_another_releases_gateway_does_not_hide_that_ours_is_down(namespace, start, fires):
    await fires(await start(), labels=target_labels(namespace, release="other"), GatewayDown="")


async def test_a_crashed_engine_is_reported_with_the_requests_that_fail(start, engine, fires):
    gateway = await start()
    await engine.kill()
    await gateway.wait_for_replicas("state", "down")
    before = await scrape(gateway)
    assert (await gateway.post(chat())).status == 503
    await fires(gateway, before, ModelDown="m", RequestsFailing="m")


async def test_streams_that_break_after_their_200_are_reported(start, engine, fires):
    error = b'data: {"error": {"message": "The engine died", "type": "InternalServerError", "code": 500}}\n\n'
    engine.handler = streams(event("Hello"), error, DONE)
    gateway = await start()
    before = await scrape(gateway)
    assert (await gateway.post(chat(stream=True))).status == 200
    await gateway.wait_for_metric(1, "requests_total")
    await fires(gateway, before, RequestsFailing="m")


async def test_wrong_answers_are_reported_while_another_replica_serves(start, engine, new_engine, fires):
    wrong = await new_engine()
    wrong.probe = says("Berlin")
    gateway = await start(m={"replicas": [engine.url, wrong.url], "known-answers": PARIS})
    await gateway.wait_for_replicas("state", "serving", "quarantined")
    await fires(gateway, ReplicaQuarantined="m")


async def test_a_saturated_model_and_one_stuck_at_zero_fire_different_alerts(start, send, engine, fires):
    engine.handler = hangs
    gateway = await start(m={"replica-concurrency": 1}, timeouts={"queue": 600})
    await send(gateway, "m", 2)
    await send(gateway, "idle", 1)
    await fires(gateway, RequestsQueueing="m", ModelNotWaking="idle")


async def test_a_high_ttft_is_reported(start, engine, fires):
    engine.handler = streams(due := asyncio.Event(), event("Hello"), DONE)
    gateway = await start()
    before = await scrape(gateway)
    response = asyncio.create_task(gateway.post(chat(stream=True)))
    await until(lambda: engine.active)
    asyncio.get_running_loop().call_later(2.55, due.set)
    await response
    await gateway.wait_for_metric(1, "time_to_first_token_seconds_count")
    await fires(gateway, before, FirstTokenSlow="m")


async def test_an_unreachable_store_and_a_rejected_config_are_reported(start, new_port, fires):
    gateway = await start(store=f"valkey://127.0.0.1:{new_port()}")
    async with gateway.reloading():
        gateway.write_config({"m": {"replica": []}})
    await fires(gateway, StoreDown="", ConfigRefused="")


async def test_user_text_is_escaped_in_queries_and_alerts(namespace, serve, engine, tmp_path):
    text, model = 'a"} or {b=\\" <{{ $value }}>\né', "My model.v1+"
    recipe = f"name: {model}\ncheckpoint: a/b\ngpus: {{cpu: }}"
    values = VALUES | {"recipes": {"mine": {"file": recipe, "autoscaling": {"enabled": True}}}}
    values["prometheus"] = VALUES["prometheus"] | {"labels": {"cluster": text}}
    values["alerts"] = {"enabled": True, "ruleLabels": {"team": text}, "disabled": ["PatchbayStoreDown"]}
    manifests = rendered(namespace, values)
    rules = manifests["PrometheusRule", "site-gateway"]["spec"]
    assert "PatchbayStoreDown" not in json.dumps(rules)
    await engine.kill()
    gateway = await serve(models={model: {"replicas": [engine.url]}})
    labels = {"model": model, "namespace": namespace.name, "release": "site", "severity": "critical", "team": text}
    alert = {"exp_labels": labels, "exp_annotations": {"summary": f"No replica of {model} is serving."}}
    down = {"alertname": "PatchbayModelDown", "eval_time": "20m", "exp_alerts": [alert]}
    load = queries(manifests["ScaledObject", "site-mine"])["load"]
    expect(tmp_path, await steady(gateway, {"cluster": text}), [(load, 5, {"{}": 0})], rules, [down])
