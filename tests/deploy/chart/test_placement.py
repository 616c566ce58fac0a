"""The chart's pod values, against a real kube-apiserver and scheduler."""

import contextlib
from collections import Counter

import pytest

from testkit.waiting import eventually
from tests.deploy.chart.cluster import CHART, engine_pods, pods_of, rendered

pytestmark = pytest.mark.deploy

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
EVERY_POD = {
    "gpu": "h200",
    "recipes": {"gemma-4": {}, "glm-5.3-bf16": {}},
    "check": {"enabled": True},
    "store": {"valkey": {"enabled": True}},
}


def pods_by_component(manifests):
    pods = [pod for manifest in manifests for pod in pods_of(manifest)]
    return [(pod["metadata"]["labels"]["app.kubernetes.io/component"], pod) for pod in pods]


def names(entries):
    return {entry["name"] for entry in entries}


def test_an_upgrade_brings_the_pod_values_to_each_pod_that_needs_them(namespace):
    priority = {"priorityClassName": namespace.name}
    namespace.cluster.create(
        "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": namespace.name}, "value": 7}
    )
    extras = priority | {
        "podLabels": {"tier": "007"},
        "podAnnotations": {"note": "a: {{ b }}"},
        "extraVolumes": [{"name": "extra", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "extraContainers": [{"name": "logs", "image": "a"}],
        "initContainers": [{"name": "fetch", "image": "a"}],
        "podSpec": {"volumes": [{"name": "other", "emptyDir": {}}]},
    }
    values = EVERY_POD | {"engines": extras, "gateway": extras, "commonLabels": {"example.com/team": "true"}}
    values |= {"check": {"enabled": True} | priority, "store": {"valkey": {"enabled": True} | priority}}
    values |= {"serviceAccount": {"create": True, "annotations": {"role": "a"}}}
    namespace.helm("install", "site", CHART, "--no-hooks", values=EVERY_POD)
    namespace.helm("upgrade", "site", CHART, "--no-hooks", values=values)
    # A hook runs before the release's own objects are made.
    checks = [pod for component, pod in pods_by_component(namespace.manifests("site")) if component == "check"]
    assert [pod["spec"].get("serviceAccountName") for pod in checks] == [None, None]
    namespace.helm("upgrade", "site", CHART, "--no-hooks", values=values)

    manifests = namespace.manifests("site")
    assert {found["metadata"]["labels"].get("example.com/team") for found in manifests} == {"true"}
    assert namespace.list("serviceaccounts")["site-pods"]["metadata"]["annotations"]["role"] == "a"
    pods = pods_by_component(manifests)
    assert Counter(component for component, _ in pods) == {"engine": 3, "check": 2, "gateway": 1, "store": 1, "test": 1}
    for component, pod in pods:
        status, admitted = namespace.admit(pod)
        assert status == 201, admitted["message"]
        metadata, spec, serves = admitted["metadata"], admitted["spec"], component in ("engine", "gateway")
        assert (spec["priority"], spec["serviceAccountName"]) == (7, "site-pods")
        assert not [name for name in names(spec["volumes"]) if name.startswith("kube-api-access")]
        assert metadata["labels"]["example.com/team"] == "true"
        assert (metadata["labels"].get("tier") == "007") == serves
        assert (metadata.get("annotations", {}).get("note") == "a: {{ b }}") == serves
        assert ("logs" in names(spec["containers"])) == serves
        assert ("extra" in names(spec["containers"][0]["volumeMounts"])) == (component != "store")
        assert ("fetch" in names(spec.get("initContainers", ()))) == (component != "store")
        assert ("other" in names(spec["volumes"])) == (serves or component == "test")


def test_an_account_of_your_own_is_used_and_may_have_its_token(namespace):
    namespace.cluster.create(namespace.path("serviceaccounts"), {"metadata": {"name": "mine"}})
    values = EVERY_POD | {"serviceAccount": {"name": "mine", "mountToken": True}}
    namespace.helm("install", "site", CHART, "--no-hooks", values=values)
    assert namespace.list("serviceaccounts").keys() == {"default", "mine"}
    for _, pod in pods_by_component(namespace.manifests("site")):
        spec = namespace.admit(pod)[1]["spec"]
        assert spec["serviceAccountName"] == "mine"
        assert [name for name in names(spec["volumes"]) if name.startswith("kube-api-access")]


@contextlib.contextmanager
def gpu_nodes(cluster, nodes):
    """Node objects with no kubelet. The API server taints a new one as not ready."""
    for name, (zone, gpus, ready) in nodes.items():
        room = {"cpu": "1000", "memory": "1000Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
        labels = {HOST: name, ZONE: zone, "nvidia.com/gpu.product": "NVIDIA-H200"}
        cluster.create("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room}})
        if ready:
            cluster.request("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
    try:
        with cluster.scheduling():
            yield
    finally:
        cluster.request("DELETE", "/api/v1/nodes")


def test_the_scheduler_spreads_engines_strictly_or_as_far_as_it_can(namespace):
    def placed(recipe, count):
        """Create `count` replicas one by one, and yield the node that each is scheduled on."""
        [template] = engine_pods([manifests["StatefulSet", f"site-{recipe}"]])
        for name in (f"{recipe}-{number}" for number in range(count)):
            namespace.cluster.create(
                namespace.path("pods"), template | {"metadata": template["metadata"] | {"name": name}}
            )
            eventually(lambda name=name: namespace.list("pods")[name]["status"].get("conditions"), "the scheduler", 120)
            yield namespace.list("pods")[name]["spec"].get("nodeName")

    recipes = {"gemma-4": {"spreadOver": [ZONE], "spreadStrictly": True}, "nemotron-3": {}}
    values = {"gpu": "h200", "cache": {"ephemeral": True}, "engines": {"spreadOver": [HOST]}, "recipes": recipes}
    manifests = rendered(namespace, values)
    nodes = {"large": ("a", 16, True), "small": ("b", 2, True), "unready": ("c", 8, False)}
    with gpu_nodes(namespace.cluster, nodes):
        assert Counter(placed("gemma-4", 6)) == {"large": 3, "small": 2, None: 1}
        assert Counter(placed("nemotron-3", 3)) == {"large": 3}
    [constraint] = engine_pods([manifests["StatefulSet", "site-nemotron-3"]])[0]["spec"]["topologySpreadConstraints"]
    assert constraint["topologyKey"] == HOST
