"""The chart as a release on a real kube-apiserver: installed, upgraded, admitted and wired together."""

import pytest
import yaml

from serving.catalog.documents import load_document
from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.gateway import endpoints
from serving.gateway.api import routes
from serving.gateway.config.schema import GatewayConfig
from testkit.terminal import patchbay
from tests.deploy.chart.cluster import APPS, CHART, engine_pods, pods_of, rendered
from tests.deploy.chart.fake_kubelet import expand
from tests.deploy.chart.values import EVERY_OPTION
from tests.deploy.images import VERSION, kind_of
from tests.released.surface import RELEASES

pytestmark = pytest.mark.deploy


@pytest.mark.parametrize("name", shipped_recipe_names())
def test_a_recipe_installs_upgrades_and_uninstalls_with_every_pod_admitted(namespace, name):
    values = EVERY_OPTION | {"gpu": "h200", "recipes": {name: {}}}
    namespace.helm("install", "site", CHART, "--no-hooks", values=values)
    upgraded = values | {"gpu": "b200", "engines": {"replicas": 2, "cacheSize": "3000Gi"}}
    namespace.helm("upgrade", "site", CHART, "--no-hooks", values=upgraded)

    manifests, recipe = namespace.manifests("site"), load_recipe(name)
    plan = plan_launch(recipe, find_gpu("cpu" if recipe.cpu_only else "b200"))
    pods = [pod for manifest in manifests for pod in pods_of(manifest)]
    assert len(pods) == (6 if plan.nodes > 1 else 5)  # the gateway, Valkey, the check, the test and the engine's
    for pod in pods:
        status, response = namespace.admit(pod)
        assert status == 201, response["message"]
    for rank, pod in enumerate(engine_pods(manifests)):
        [container] = pod["spec"]["containers"]
        kind = kind_of(plan.gpu.name, plan.engine, plan.vllm)
        assert container["image"] == f"registry.example.com/team/patchbay:{VERSION}-{kind}"
        assert container["resources"].get("limits", {}).get("nvidia.com/gpu", 0) == plan.gpu_count // plan.nodes
        assert pod["spec"].get("nodeSelector") == (plan.gpu.card and {"nvidia.com/gpu.product": "NVIDIA-B200"})
        assert bool(pod["spec"]["tolerations"]) == bool(plan.gpu.card)
        injected = {"LWS_LEADER_ADDRESS": "leader.site", "LWS_WORKER_INDEX": str(rank)}
        no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/nonexistent"}
        words = [expand(word, injected) for word in container["args"]]
        command = patchbay("serve", "--dry-run", *words, env=no_hub).stdout
        assert f"vllm serve {plan.checkpoint} " in command
        assert (f"--master-addr leader.site --node-rank {rank}" in command) == (plan.nodes > 1)
        assert ("--headless" in command) == (rank > 0)

    namespace.helm("uninstall", "site")
    for plural, group in [("statefulsets", APPS), ("deployments", APPS), ("services", "api/v1"), ("secrets", "api/v1")]:
        assert not namespace.list(plural, group)


def test_a_privileged_pod_is_rejected(namespace):
    [pod] = engine_pods(rendered(namespace, {}).values())
    pod["spec"]["containers"][0]["securityContext"] |= {"privileged": True, "allowPrivilegeEscalation": True}
    status, response = namespace.admit(pod)
    assert status == 403
    assert 'violates PodSecurity "restricted' in response["message"]


def test_all_recipes_fit_in_one_release_with_the_longest_name(namespace, tmp_path):
    release = "9" + "x" * 52
    namespace.helm("install", release, CHART, values={"gpu": "B200", "recipes": dict.fromkeys(shipped_recipe_names())})
    [config] = (each for name, each in namespace.list("configmaps").items() if not name.endswith("-pins"))
    (file := tmp_path / "gateway.yaml").write_text(config["data"]["_gateway.yaml"])
    models = load_document(file, GatewayConfig).models
    assert sorted(models) == shipped_recipe_names()
    headless = {name for name, found in namespace.list("services").items() if found["spec"]["clusterIP"] == "None"}
    assert {model.replicas[0].host for model in models.values()} == {f"{n}.{namespace.name}.svc" for n in headless}
    assert [found["spec"]["replicas"] for found in namespace.list("deployments", APPS).values()] == [2]


def test_the_ingress_has_every_route_and_not_the_metrics(namespace):
    [rule] = rendered(namespace, {"ingress": EVERY_OPTION["ingress"]})["Ingress", "site-gateway"]["spec"]["rules"]
    prefixes = tuple(f"{found['path']}/" for found in rule["http"]["paths"])
    paths = {*routes._FIXED, *routes.WEBSOCKETS, *endpoints._PATHS}
    assert {path for path in paths if not f"{path}/".startswith(prefixes)} == {"/health", "/ready", "/metrics"}


@pytest.mark.parametrize(
    ("choice", "tls"),
    [
        ({"tlsSecret": "mine"}, [{"hosts": ["*.example.com"], "secretName": "mine"}]),
        ({"tls": "controller"}, [{"hosts": ["*.example.com"]}]),
        ({"tls": "external"}, None),
    ],
)
def test_the_ingress_has_the_tls_that_was_chosen(namespace, choice, tls):
    namespace.helm("install", "site", CHART, values={"ingress": {"enabled": True, "host": "*.example.com"} | choice})
    assert namespace.list("ingresses", "apis/networking.k8s.io/v1")["site-gateway"]["spec"].get("tls") == tls


def gateway_config(namespace, values, folder):
    (file := folder / "gateway.yaml").write_text(
        rendered(namespace, {"gateway": values})["ConfigMap", "site-config"]["data"]["_gateway.yaml"]
    )
    return load_document(file, GatewayConfig)


def test_a_service_that_leaves_the_cluster_requires_a_key_for_metrics(namespace, tmp_path):
    service = {"type": "LoadBalancer", "tls": "external", "annotations": {"example.com/certificate": "a: b"}}
    found = rendered(namespace, {"gateway": {"service": service}})["Service", "site-gateway"]
    assert found["metadata"]["annotations"] == service["annotations"]
    assert gateway_config(namespace, {"service": service}, tmp_path).protect_metrics
    assert not gateway_config(namespace, {}, tmp_path).protect_metrics


@pytest.mark.parametrize(
    ("memory", "limits", "buffered"),
    [
        ("2Gi", {}, 1024),
        ("1Gi", {}, 640),
        (2**30, {}, 640),
        ("0.5Gi", {}, 128),
        ("1G", {"body_mib": 16}, 761),
        ("1Gi", {"buffered-mib": 200}, 200),
    ],
)
def test_the_buffers_fit_in_the_gateways_memory_limit(namespace, tmp_path, memory, limits, buffered):
    values = {"resources": {"limits": {"memory": memory}}, "config": {"limits": limits}}
    assert gateway_config(namespace, values, tmp_path).limits.buffered_mib == buffered


def test_network_policies_and_disruption_budgets_select_the_right_pods(namespace):
    manifests = rendered(namespace, {"gpu": "h200", "recipes": {"gemma-4": {}, "glm-5.3-bf16": {}}})
    pods = [pod["metadata"] for manifest in manifests.values() for pod in pods_of(manifest)]

    def selected(labels):
        return [pod["name"] for pod in pods if labels.items() <= pod["labels"].items()]

    gateway, spanning = ["site-gateway"], 2 * ["site-glm-5-3-bf16"]
    for name, members, peers in [("site-gemma-4", ["site-gemma-4"], []), ("site-glm-5-3-bf16", spanning, [spanning])]:
        policy = manifests["NetworkPolicy", name]["spec"]
        assert selected(policy["podSelector"]["matchLabels"]) == members
        assert [selected(rule["from"][0]["podSelector"]["matchLabels"]) for rule in policy["ingress"]] == [
            gateway,
            *peers,
        ]
        assert selected(manifests["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"]) == members
        assert selected(manifests["Service", f"{name}-engines"]["spec"]["selector"]) == [name]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_releases_values_still_give_an_engine_for_each_recipe(namespace, release):
    values = yaml.safe_load((release / "values.yaml").read_text())
    for recipe in values["recipes"].values():
        if "vllm" in recipe:  # The changelog's step for a recipe that chose the older engine
            recipe["vllm"] = current_pin().omni_vllm
    manifests = rendered(namespace, values)
    commands = [" ".join(pod["spec"]["containers"][0]["args"]) for pod in engine_pods(manifests.values())]
    assert [name for name in values["recipes"] if not any(name in command for command in commands)] == []
