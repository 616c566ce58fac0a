"""Values that the chart rejects."""

import pytest

from tests.deploy.chart.cluster import CHART
from tests.deploy.chart.values import DATA_ON_A_CLAIM, STORE_FILE_ON_A_CLAIM
from tests.deploy.images import NEWEST, OLDER

pytestmark = pytest.mark.deploy

SCRAPED = {"serviceMonitor": {"enabled": True}}
INGRESS = {"enabled": True, "host": "llm.example.com"}
BUFFERS = {"buffered-mib": 2000}
FILE_IN_A_VARIABLE = {"name": "gateway", "env": [{"name": "PATCHBAY_STORE", "value": "/tmp/a.db"}]}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"gpu": "a100"}, 'gpu: "a100" is not a GPU'),
        ({"gpus": "h200"}, "gpus"),
        ({"recipes": {"gemma-4": {}}}, "gpu: recipes.gemma-4 needs one of b200"),
        ({"recipes": {"gemma4": {}}}, "recipes.gemma4: there is no such recipe"),
        ({"recipes": {"demo": {"replica": 2}}}, "replica"),
        ({"recipes": {"demo": {"replicas": -1}}}, "replicas"),
        ({"recipes": {"demo": {}, "Demo": {}}}, "collides"),
        ({"gpu": "rtx5090", "recipes": {"glm-5.3": {}}}, "recipes.glm-5.3: it does not run on rtx5090"),
        ({"gpu": "h100", "recipes": {"glm-5.3-fp8": {}}}, "more than its layouts hold on GPUs of 80 GiB"),
        (
            {"gpu": "h200", "recipes": {"mine": {"file": "checkpoint: a/b\ngpus: {h200: {unsupported: 9%s over.}}"}}},
            "recipes.mine: it does not run on h200: 9%s over. It runs on nothing",
        ),
        ({"gpu": "h200", "recipes": {"glm-5.3": {"gpuCount": 2}}}, "recipes.glm-5.3.gpuCount"),
        ({"recipes": {"mine": {"file": "mine.yaml"}}}, "recipes.mine.file: expected the text of a recipe"),
        ({"recipes": {"mine": {"file": "checkpoint: a/b\ngpus: {cpu: {nodes: two}}"}}}, "recipes.mine.file: `nodes`"),
        ({"engines": {"vllm": "0.1.0"}}, f"recipes.demo: the text engine runs on vLLM {NEWEST} or {OLDER}"),
        ({"gpu": "h200", "recipes": {"qwen3-omni": {"vllm": "0.1.0"}}}, "the omni engine runs on vLLM"),
        ({"image": {"registry": "https://example.com"}}, "registry"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"ingress": INGRESS}, "ingress.tlsSecret: without TLS"),
        ({"ingress": INGRESS | {"tlsSecret": "a", "tls": "none"}}, "give tlsSecret or tls"),
        ({"gateway": {"service": {"type": "NodePort"}}}, "gateway.service.tls: a NodePort serves plain HTTP"),
        ({"gateway": {"service": {"type": "LoadBalancer"}}}, "gateway.service.tls: a LoadBalancer"),
        ({"gateway": {"resources": {"limits": {"memory": "256Mi"}}}}, "Raise it to 512Mi"),
        ({"gateway": {"resources": {"limits": {"memory": "1Gi"}}, "config": {"limits": BUFFERS}}}, "to 2384Mi"),
        ({"store": {"valkey": {"enabled": False}}}, "store.valkey.enabled is false and no other store"),
        ({"gateway": {"replicas": 1, "config": {"store": "/data/a.db"}}}, "/data/a.db is not on a persistentVolume"),
        ({"gateway": {"replicas": 1, "config": {"store": "a.db"}}}, "/config/a.db is not on a persistentVolume"),
        ({"gateway": STORE_FILE_ON_A_CLAIM | {"config": {"store": "/ledger/../data/a.db"}}}, "/data/a.db is not on a"),
        ({"gateway": STORE_FILE_ON_A_CLAIM | {"replicas": 2}}, "gateway pods cannot share the file /ledger/usage.db"),
        ({"gateway": DATA_ON_A_CLAIM | {"replicas": 2}}, "gateway pods cannot share the file /data/usage.db"),
        ({"gateway": {"podSpec": {"containers": [FILE_IN_A_VARIABLE]}}}, "/tmp/a.db is not on a persistentVolume"),
        ({"apiKeys": {"keys": {"a": "b"}, "existingSecret": "c"}}, "apiKeys: give keys or existingSecret"),
        ({"store": {"url": "valkey://a", "valkey": {"enabled": True}}}, "store: give one of"),
        ({"store": {"url": "valkey://a"}, "gateway": {"config": {"store": "valkey://b"}}}, "or gateway.config.store"),
        ({"store": {"url": "host:6379"}}, "store.url: write valkey://"),
        ({"recipes": {"a": {"checkpoint": "https://huggingface.co/a/b"}}}, "is neither a hub id"),
        ({"recipes": {"a": {"checkpoint": "./models/a"}}}, "nor a folder's absolute path"),
        ({"recipes": {"a": {"checkpoint": "Gemma-4"}}}, 'recipes.a.checkpoint: "Gemma-4" is a recipe'),
        ({"recipes": {"a": {"checkpoint": "/models/a"}}}, "nothing is mounted at /models"),
        ({"recipes": {"a": {"checkpoint": "a/b", "gpuCount": 2}}}, "there is no layout for 2 x cpu"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "commonLabels: the chart sets app.kubernetes.io/name"),
        ({"engines": {"podLabels": {"patchbay/role": "a"}}}, "recipes.demo.podLabels: the chart sets patchbay/role"),
        ({"gateway": {"podLabels": {"team": "a b"}}}, "team"),
        ({"engines": {"extraVolumes": [{"name": "cache"}]}}, 'recipes.demo.extraVolumes: the name "cache" is taken'),
        ({"gateway": {"extraVolumeMounts": [{"name": "a", "mountPath": "/keys"}]}}, 'mountPath "/keys" is taken'),
        ({"engines": {"extraContainers": [{"name": "engine", "image": "a"}]}}, 'the name "engine" is taken'),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "it needs serviceAccount.create"),
        ({"alerts": {"enabled": True}}, "Set serviceMonitor.enabled, or prometheus.labels"),
        (SCRAPED | {"alerts": {"enabled": True, "disabled": ["Down"]}}, 'alerts.disabled: "Down" is not an alert'),
        (SCRAPED | {"engines": {"autoscaling": {"enabled": True}}}, "prometheus.url: autoscaling needs"),
        ({"alerts": {"errorRatio": "5%"}}, "errorRatio"),
        ({"prometheus": {"url": "prometheus:9090"}}, "url"),
        ({"engines": {"replicas": 5, "autoscaling": {"enabled": True}}}, "maxReplicas: 4 is below the minimum of 5"),
    ],
)
def test_bad_values_are_rejected_by_name(namespace, values, named):
    done = namespace.helm("install", "site", CHART, values=values, check=False)
    assert done.returncode
    assert named in done.stderr
    assert not namespace.list("services")
