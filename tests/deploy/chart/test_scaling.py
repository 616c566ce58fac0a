"""The chart's objects for KEDA and Prometheus Operator, against a real kube-apiserver."""

import json
import shutil

import pytest
import yaml

from tests.deploy.chart.cluster import APPS, CHART, rendered

pytestmark = pytest.mark.deploy

KEDA, MONITORING = "apis/keda.sh/v1alpha1", "apis/monitoring.coreos.com/v1"
STRICT_DRY_RUN = "?dryRun=All&fieldValidation=Strict"
MONITORED = {
    "serviceMonitor": {"enabled": True, "endpoint": {"authorization": {"credentials": {"name": "a", "key": "b"}}}},
    "prometheus": {
        "url": "http://prometheus.monitoring:9090/",
        "trigger": {"authenticationRef": {"name": "login"}, "metadata": {"authModes": "bearer"}},
    },
    "alerts": {"enabled": True},
}
SCALED = MONITORED | {
    "gpu": "h200",
    "engines": {"autoscaling": {"enabled": True, "maxReplicas": 8}},
    "recipes": {
        "gemma-4": {"autoscaling": {"minReplicas": 0, "idleSeconds": 7200, "waitSeconds": 90}},
        "glm-5.3-bf16": {"replicas": 2},
        "llama-4": {"replicas": 3, "autoscaling": {"enabled": False}},
        "nemotron-3": {"replicas": 0},
    },
}


def replicas(namespace):
    engines = namespace.list("statefulsets", APPS).items()
    return {name: found["spec"]["replicas"] for name, found in engines if name != "site-usage-store"}


def test_every_field_is_one_that_the_operators_define(namespace):
    groups = {"ScaledObject": KEDA, "PrometheusRule": MONITORING, "ServiceMonitor": MONITORING}
    custom = [found for found in rendered(namespace, SCALED).values() if found["kind"] in groups]
    assert {found["kind"] for found in custom} == groups.keys()
    for found in custom:
        path = namespace.path(f"{found['kind'].lower()}s", groups[found["kind"]]) + STRICT_DRY_RUN
        status, response = namespace.cluster.request("POST", path, found)
        assert status == 201, response["message"]
        found["spec"]["misspelt"] = 1
        assert 'unknown field "spec.misspelt"' in namespace.cluster.request("POST", path, found)[1]["message"]


def test_keda_gets_each_engine_that_scales_and_an_upgrade_leaves_its_count_alone(namespace):
    assert "gemma-4: 0 to 8 x (1 x h200)" in namespace.helm("install", "site", CHART, values=SCALED).stdout
    scaled = {name: found["spec"] for name, found in namespace.list("scaledobjects", KEDA).items()}
    bounds = {name: (spec["minReplicaCount"], spec["maxReplicaCount"]) for name, spec in scaled.items()}
    assert bounds == {"site-gemma-4": (0, 8), "site-glm-5-3-bf16": (2, 8)}
    assert scaled["site-gemma-4"]["cooldownPeriod"] == 7200
    for spec in scaled.values():
        target = spec["scaleTargetRef"]
        assert target["name"] in namespace.list(f"{target['kind'].lower()}s", f"apis/{target['apiVersion']}")
        for trigger in spec["triggers"]:
            assert trigger["authenticationRef"] == {"name": "login"}
            expected = {"serverAddress": "http://prometheus.monitoring:9090", "ignoreNullValues": "false"}
            assert trigger["metadata"].items() >= (expected | {"authModes": "bearer"}).items()
        # KEDA copies these into a HorizontalPodAutoscaler, which has limits that KEDA's definition lacks.
        copied = spec["advanced"]["horizontalPodAutoscalerConfig"] | {"scaleTargetRef": target, "maxReplicas": 8}
        path = namespace.path("horizontalpodautoscalers", "apis/autoscaling/v2") + STRICT_DRY_RUN
        namespace.cluster.create(path, {"metadata": {"name": f"keda-hpa-{target['name']}"}, "spec": copied})
    models = yaml.safe_load(namespace.list("configmaps")["site-config"]["data"]["_gateway.yaml"])["models"]
    assert {name: model["wait"] for name, model in models.items() if "wait" in model} == {"gemma-4": 90}
    assert namespace.list("servicemonitors", MONITORING)["site-gateway"]["spec"]["endpoints"][0]["interval"] == "10s"

    for count in (0, 5):
        scale = namespace.path("statefulsets", APPS) + "/site-gemma-4/scale?fieldManager=keda"
        assert namespace.cluster.request("PATCH", scale, {"spec": {"replicas": count}})[0] == 200
        namespace.helm("upgrade", "site", CHART, values=SCALED | {"drainSeconds": 60 + count})
        assert replicas(namespace) == {"site-gemma-4": count, "site-llama-4": 3, "site-nemotron-3": 0}


def test_a_release_from_before_these_values_upgrades_with_reuse_values(namespace, tmp_path):
    """That flag keeps the earlier chart's defaults, so the newer ones are missing."""
    older = shutil.copytree(CHART, tmp_path / "helm")
    defaults = yaml.safe_load((older / "values.yaml").read_text())
    released = (CHART.parent / "tests/released/0.1.0/surface.txt").read_text()

    def as_released(values, path=""):
        kept = {name: value for name, value in values.items() if f"key chart {path}.{name}\n" in released}
        sections = [name for name in kept if f"key chart {path}.{name}." in released and name != "recipes"]
        return kept | {name: as_released(kept[name], f"{path}.{name}") for name in sections}

    (older / "values.yaml").write_text(json.dumps(as_released(defaults)))
    assert "autoscaling" not in (older / "values.yaml").read_text()
    values = {"apiKeys": {"keys": {"a": "b"}}}
    rejection = namespace.helm("install", "site", older, values=values, check=False)
    assert "store.valkey is not set. --reuse-values leaves out" in rejection.stderr
    namespace.helm("install", "site", older, values=values | {"store": {"url": "valkey://a"}})
    namespace.helm("upgrade", "site", CHART, "--reuse-values")
    reused = namespace.manifests("site")
    scale = ["--set=engines.autoscaling.enabled=true"]
    rejection = namespace.helm("upgrade", "site", CHART, "--reuse-values", *scale, values=MONITORED, check=False)
    assert "use --reset-then-reuse-values" in rejection.stderr
    namespace.helm("upgrade", "site", CHART, "--reset-then-reuse-values")
    assert namespace.manifests("site") == reused
