"""The chart's containers, with their rendered commands and configuration, under Docker."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.catalog.recipes import load_recipe
from testkit.waiting import eventually
from tests.deploy.chart.cluster import CHART, pods_of
from tests.deploy.chart.fake_kubelet import fake_kubelet
from tests.deploy.chart.prometheus import queries, scraping, target_labels
from tests.deploy.client import answer, curl, listed_models, requests_counted
from tests.deploy.images import REGISTRY, inspect
from tests.deploy.tools import run

pytestmark = pytest.mark.deploy

# A single-threaded engine imports vLLM only once. The engines under Compose keep the default.
VALUES = {"image": {"registry": REGISTRY}, "engines": {"env": {"OMP_NUM_THREADS": "1"}}}
CUSTOM_RECIPE = (
    "\ufeffcheckpoint: HuggingFaceTB/SmolLM2-135M-Instruct\r\noptions: {max_model_len: 512}\r\ngpus:\r\n  CPU:\r\n"
)


@pytest.fixture
def kubelet(cpu_images, namespace, tmp_path):
    with fake_kubelet(namespace, tmp_path) as running:
        yield running


def test_the_demo_answers_through_the_gateway_and_passes_helm_test(namespace, kubelet, valkey_image):
    store = {"store": {"valkey": {"image": valkey_image}}}
    namespace.helm("install", "site", CHART, values=VALUES | store)
    workloads = [found for found in namespace.manifests("site") if found["kind"] in ("Deployment", "StatefulSet")]
    pods = {pod["metadata"]["name"]: pod for workload in workloads for pod in pods_of(workload)}
    containers = {name: kubelet.start(pod) for name, pod in pods.items()}
    gateway = containers["site-gateway"]
    url = f"http://{run('docker', 'port', gateway, '8000').stdout.strip()}"
    key = base64.b64decode(namespace.list("secrets")["site-api-keys"]["data"]["keys"]).decode()

    def serves():
        running = run("docker", "ps", "--format={{.Names}}").stdout.split()
        for container in containers.values():
            assert container in running, run("docker", "logs", "--tail=60", container).output
        return listed_models(url, key) == ["demo"]

    eventually(serves, "the demo", pause=2)
    assert "Paris" in answer(url, "demo", key)
    assert curl(f"{url}/v1/models")[0] == 401
    engine = f"http://{run('docker', 'port', containers['site-demo'], '8000').stdout.strip()}"
    assert [curl(f"{engine}/v1/models", each)[0] for each in (None, key)] == [401, 401]
    assert curl(f"{engine}/tokenize", body={"prompt": "a"})[0] == 401
    assert curl(f"{engine}/health")[0] == 200
    assert "known answers passed" in run("docker", "exec", gateway, "patchbay", "status").stdout
    assert requests_counted(url, key) == 1
    second_gateway = kubelet.start(pods["site-gateway"])
    eventually(
        lambda: "Total" in run("docker", "exec", second_gateway, "patchbay", "usage", check=False).stdout, "usage", 120
    )
    run("docker", "kill", second_gateway)
    assert "NOAUTH" in run("docker", "exec", containers["site-usage-store"], "valkey-cli", "ping", check=False).output
    # A postStart hook that fails gets its container killed.
    run(
        "docker",
        "exec",
        gateway,
        *pods["site-gateway"]["spec"]["containers"][0]["lifecycle"]["postStart"]["exec"]["command"],
    )

    kubelet.helm("test", "site")
    assert "Paris" in kubelet.logs["site-test"]
    assert "Verdict: " in kubelet.logs["site-test"]

    # As in a node drain: the store stops, and then a gateway that has counts for it.
    counted = requests_counted(url, key)
    run("docker", "stop", containers["site-usage-store"])
    assert "Paris" in answer(url, "demo", key)
    run("docker", "kill", "--signal=TERM", gateway)
    eventually(lambda: curl(f"{url}/health")[0] == 0, "the gateway to stop listening", 60)
    run("docker", "start", containers["site-usage-store"])
    assert run("docker", "wait", gateway).stdout.strip() == "0"

    # The gateway can only start with this configuration if it finds and reads the recipe.
    values = VALUES | store | {"recipes": {"mine": {"file": CUSTOM_RECIPE}}, "startupSeconds": 1}
    namespace.helm("upgrade", "site", CHART, values=values)
    run("docker", "kill", containers["site-demo"])
    [pod] = pods_of(namespace.list("deployments", "apis/apps/v1")["site-gateway"] | {"kind": "Deployment"})
    replacement = kubelet.start(pod)
    eventually(lambda: run("docker", "exec", replacement, "patchbay-healthy", check=False).returncode == 0, "a gateway")
    url = f"http://{run('docker', 'port', replacement, '8000').stdout.strip()}"
    assert eventually(lambda: requests_counted(url, key), "usage", 60) == counted + 1
    namespace.cluster.request("DELETE", f"{namespace.path('pods')}/site-test")
    assert kubelet.helm("test", "site", check=False).returncode
    assert "mine: 503" in kubelet.logs["site-test"]


def test_a_request_for_a_checkpoint_at_zero_reaches_kedas_query_and_is_answered(namespace, kubelet, tmp_path):
    """The test acts as KEDA: it queries Prometheus, and starts the engine's pod."""
    checkpoint = load_recipe("demo").checkpoint
    entry = {"checkpoint": checkpoint, "autoscaling": {"enabled": True, "minReplicas": 0}}
    values = VALUES | {"recipes": {"small": entry}, "apiKeys": {"keys": {"a": "key"}}}
    values |= {"serviceMonitor": {"enabled": True}, "prometheus": {"url": "http://prometheus"}}
    namespace.helm("install", "site", CHART, values=values)
    manifests = {each["kind"]: each for each in namespace.manifests("site") if "store" not in each["metadata"]["name"]}
    gateway = kubelet.start(*pods_of(manifests["Deployment"]))
    url = f"http://{run('docker', 'port', gateway, '8000').stdout.strip()}"
    in_use = queries(manifests["ScaledObject"])["in-use"]

    source = manifests["ServiceMonitor"]["spec"]["endpoints"][0]["authorization"]["credentials"]
    token = base64.b64decode(namespace.list("secrets")[source["name"]]["data"][source["key"]]).decode()
    assert eventually(lambda: curl(f"{url}/v1/models", token)[0], "the gateway", 120) == 401
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    [by_key] = (panel["targets"][0]["expr"] for panel in panels if panel["title"] == "Requests by key")
    by_key = by_key.replace("$job", "gateway").replace("$model", "small").replace("$__rate_interval", "1m")

    with scraping(tmp_path, url, target_labels(namespace), token) as run_query, ThreadPoolExecutor() as pool:
        eventually(lambda: run_query(in_use) == 0, "a scrape", 120)
        assert listed_models(url, "key") == ["small"]
        response = pool.submit(answer, url, checkpoint, "key")
        eventually(lambda: run_query(in_use) == 1, "the request to show", 60)
        assert not response.done()
        engine = kubelet.start(*pods_of(manifests["StatefulSet"]))
        eventually(lambda: response.done() or not inspect(engine)["State"]["Running"], "the answer", pause=2)
        assert inspect(engine)["State"]["Running"], run("docker", "logs", "--tail=60", engine).output
        assert "Paris" in response.result()
        eventually(lambda: run_query(f'count({by_key} and on (key) {{key="a"}})') == 1, "the panel to show the key", 60)
    assert 'key="a"' not in curl(f"{url}/metrics")[1]
    assert "Paris" in answer(url, "small", "key")
    assert "known answers passed" in run("docker", "exec", gateway, "patchbay", "status").stdout


def test_the_check_passes_a_valid_recipe_and_blocks_a_broken_upgrade(namespace, kubelet):
    values = VALUES | {"check": {"enabled": True}, "recipes": {"mine": {"file": CUSTOM_RECIPE}}}
    done = kubelet.helm("install", "site", CHART, values=values, check=False)
    assert done.returncode == 0, (done.output, kubelet.logs)
    assert "SmolLM2-135M-Instruct" in kubelet.logs["site-mine-check"]

    broken = values | {"engines": {"flags": ["--max-modle-len", 64]}}
    assert kubelet.helm("upgrade", "site", CHART, values=broken, check=False).returncode
    assert "--max-modle-len" in kubelet.logs["site-mine-check"]
    assert namespace.list("statefulsets", "apis/apps/v1")["site-mine"]["metadata"]["generation"] == 1
