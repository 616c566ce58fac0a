"""A user's `podSpec`, merged into the chart's own."""

import pytest
import yaml

from tests.deploy.chart.cluster import engine_pods, pods_of, rendered
from tests.deploy.chart.values import EVERY_OPTION

pytestmark = pytest.mark.deploy


def test_the_lists_of_a_pod_spec_are_added_to_the_charts(namespace):
    def pods(values):
        found = [pod for manifest in rendered(namespace, values).values() for pod in pods_of(manifest)]
        named = {pod["spec"]["containers"][0]["name"]: pod for pod in found}
        return {name: named[name] for name in ("engine", "gateway", "check", "test")}

    values = EVERY_OPTION | {"gpu": "h200", "recipes": {"gemma-4": {}}}
    plain = pods(values)
    more = {
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "imagePullSecrets": [{"name": "other"}],
        "tolerations": [{"key": "team", "operator": "Exists"}],
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
    }
    inside = {"volumeMounts": [{"name": "extra", "mountPath": "/extra"}], "env": [{"name": "A", "value": "b"}]}
    for section, name in {"engines": "engine", "gateway": "gateway", "check": "check"}.items():
        sidecar = {key: plain[name]["spec"]["containers"][0][key] for key in ("image", "securityContext")}
        containers = [sidecar | {"name": "sidecar"}, inside | {"name": name}]
        values[section] = values.get(section, {}) | {"podSpec": more | {"containers": containers}}

    for name, pod in pods(values).items():
        before, after = plain[name]["spec"], pod["spec"]
        for key, added in more.items():
            assert sorted(after[key], key=yaml.safe_dump) == sorted(before.get(key, []) + added, key=yaml.safe_dump)
        [own] = before["containers"]
        if name == "test":
            assert after["containers"] == [own]
        else:
            assert after["containers"][0] == own | {key: own[key] + added for key, added in inside.items()}
            assert [container["name"] for container in after["containers"]] == [name, "sidecar"]
        status, response = namespace.admit(pod)
        assert status == 201, response["message"]


def test_a_pod_spec_that_repeats_the_charts_entries_replaces_them(namespace):
    values = {"gpu": "h200", "cache": {"ephemeral": True}, "recipes": {"gemma-4": {}}}
    [pod] = engine_pods(rendered(namespace, values).values())
    spec = pod["spec"]
    spec["volumes"][-1] = {"name": "cache", "persistentVolumeClaim": {"claimName": "mine"}}
    spec["containers"][0]["readinessProbe"] = {"exec": {"command": ["true"]}}
    values |= {"engines": {"podSpec": spec}, "gateway": {"podSpec": {"topologySpreadConstraints": []}}}
    manifests = rendered(namespace, values)
    assert engine_pods(manifests.values()) == [pod]
    assert manifests["Deployment", "site-gateway"]["spec"]["template"]["spec"]["topologySpreadConstraints"] == []
