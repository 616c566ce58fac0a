"""The chart's containers, with their rendered commands and configuration, under Docker."""

import base64

import pytest

from tests.deploy.client import answer, curl, listed_models
from tests.deploy.cluster import CHART, pods_of
from tests.deploy.images import REGISTRY, inspect
from tests.deploy.node import docker_node
from tests.deploy.tools import eventually, run

pytestmark = pytest.mark.deploy

VALUES = {"image": {"registry": REGISTRY}, "check": {"enabled": True}}
OWN_RECIPE = (
    "\ufeffcheckpoint: HuggingFaceTB/SmolLM2-135M-Instruct\r\noptions: {max_model_len: 512}\r\ngpus:\r\n  CPU:\r\n"
)


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()


@pytest.fixture
def node(cpu_images, namespace, tmp_path):
    with docker_node(namespace, tmp_path) as running:
        yield running


def test_the_demo_and_an_own_recipe_pass_the_check_and_answer(namespace, node):
    values = VALUES | {"recipes": {"demo": {}, "mine": {"file": OWN_RECIPE}}}
    done = node.helm("install", "site", CHART, "--set=check.allowUnknown=false", values=values, check=False)
    assert done.returncode == 0, (done.output, node.logs)
    assert node.logs.keys() == {"site-demo-check", "site-mine-check"}
    workloads = [found for found in namespace.manifests("site") if found["kind"] in ("Deployment", "StatefulSet")]
    pods = {pod["metadata"]["name"]: pod for workload in workloads for pod in pods_of(workload)}
    containers = {name: node.start(pod) for name, pod in pods.items()}
    gateway = containers["site-gateway"]
    url = f"http://{run('docker', 'port', gateway, '8000').stdout.strip()}"
    key = base64.b64decode(namespace.list("secrets")["site-api-keys"]["data"]["keys"]).decode()

    def serves_both():
        for container in containers.values():
            assert inspect(container)["State"]["Running"], run("docker", "logs", "--tail=60", container).output
        return sorted(listed_models(url, key) or ()) == ["demo", "mine"]

    eventually(serves_both, "both models")
    assert "Paris" in answer(url, "demo", key)
    assert "Paris" in answer(url, "mine", key)
    assert curl(f"{url}/v1/models")[0] == 401
    # A postStart hook that fails gets its container killed.
    run(
        "docker",
        "exec",
        gateway,
        *pods["site-gateway"]["spec"]["containers"][0]["lifecycle"]["postStart"]["exec"]["command"],
    )

    node.helm("test", "site")
    assert "Paris" in node.logs["site-test"]
    assert "mine answered" in node.logs["site-test"]

    run("docker", "kill", containers["site-mine"])
    namespace.helm("upgrade", "site", CHART, "--no-hooks", values=values | {"startupSeconds": 1})
    namespace.cluster.request("DELETE", f"{namespace.path('pods')}/site-test")
    assert node.helm("test", "site", check=False).returncode
    assert "mine: 50" in node.logs["site-test"]


def test_a_fault_stops_the_install_before_any_engine_exists(namespace, node):
    values = VALUES | {"recipes": {"demo": {"flags": ["--max-model-len", 1000000]}}}
    assert node.helm("install", "site", CHART, values=values, check=False).returncode
    assert "1000000" in node.logs["site-demo-check"].replace(",", "")
    assert not namespace.list("statefulsets", "apis/apps/v1")
