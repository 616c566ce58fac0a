"""The chart's keys, tokens and usage store, against a real kube-apiserver."""

import base64
import json
import runpy
import shutil
from urllib.error import HTTPError

import pytest

from serving.catalog.documents import load_document
from serving.gateway.config.schema import KeysFile
from tests.deploy.chart.cluster import APPS, CHART, engine_pods, pods_of, rendered
from tests.deploy.chart.values import DATA_ON_A_CLAIM, STORE_FILE_ON_A_CLAIM

pytestmark = pytest.mark.deploy

RBAC = "apis/rbac.authorization.k8s.io/v1"
SCRAPED = {"serviceMonitor": {"enabled": True}}
GENERATED = {("site-engine-key", "key"), ("site-metrics-key", "key"), ("site-usage-store", "password")}


def secret(namespace, name, key):
    return base64.b64decode(namespace.list("secrets")[name]["data"][key]).decode()


def secrets_used(manifests):
    containers = [each for found in manifests for pod in pods_of(found) for each in pod["spec"]["containers"]]
    sources = [each.get("valueFrom", {}).get("secretKeyRef") for found in containers for each in found.get("env", ())]
    return {(source["name"], source["key"]) for source in sources if source and not source.get("optional")}


def test_secrets_are_kept_across_upgrades_and_keys_rotate_without_a_restart(namespace, tmp_path):
    namespace.helm("install", "site", CHART, values={"hubToken": {"value": "hf_example\n"}})
    generated = secret(namespace, "site-api-keys", "keys")
    namespace.helm("upgrade", "site", CHART, values={"gateway": {"config": {"access-log": False}}})
    assert len(generated) > 40
    assert secret(namespace, "site-api-keys", "keys") == generated
    assert secret(namespace, "site-hub-token", "token") == "hf_example"

    namespace.helm("upgrade", "site", CHART, values={"apiKeys": {"keys": {"a": "007", "b": {"key": ["old", "new"]}}}})
    (file := tmp_path / "keys").write_text(secret(namespace, "site-api-keys", "keys"))
    assert {name: key.key for name, key in load_document(file, KeysFile).keys.items()} == {
        "a": ("007",),
        "b": ("old", "new"),
    }
    workloads = namespace.list("deployments", APPS) | namespace.list("statefulsets", APPS)
    assert [found["metadata"]["generation"] for found in workloads.values()] == [1, 1, 1]


def test_existing_secrets_and_claims_are_used_as_they_are(namespace):
    values = {"apiKeys": {"existingSecret": "my-keys"}, "hubToken": {"existingSecret": "my-token"}}
    values |= {"engineKey": {"existingSecret": "my-key"}, "store": {"valkey": {"existingSecret": "my-password"}}}
    values |= {"serviceMonitor": {"enabled": True, "endpoint": {"bearerTokenSecret": {"name": "a", "key": "b"}}}}
    manifests = rendered(namespace, values | {"cache": {"existingClaim": "shared"}})
    assert not {"Secret", "Job"} & {kind for kind, _ in manifests}
    assert secrets_used(manifests.values()) == {("my-token", "token"), ("my-key", "key"), ("my-password", "password")}
    assert "authorization" not in manifests["ServiceMonitor", "site-gateway"]["spec"]["endpoints"][0]
    assert '"secretName": "my-keys"' in json.dumps(manifests["Deployment", "site-gateway"])
    [pod] = engine_pods(manifests.values())
    assert pod["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "my-token"
    caches = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if volume["name"] == "cache"]
    assert caches == [{"claimName": "shared"}]


def store_of(manifests):
    [container] = manifests["Deployment", "site-gateway"]["spec"]["template"]["spec"]["containers"]
    return {found.pop("name"): found for found in container["env"]}.get("PATCHBAY_STORE")


def test_the_charts_valkey_is_admitted_and_keeps_its_password_and_claim(namespace):
    assert "statefulset/site-usage-store" in namespace.helm("install", "site", CHART).stdout
    passwords = [secret(namespace, "site-usage-store", "password")]
    for size in ("1Gi", "2Gi"):
        namespace.helm("upgrade", "site", CHART, values={"store": {"valkey": {"enabled": True, "size": size}}})
        passwords.append(secret(namespace, "site-usage-store", "password"))
    assert len(set(passwords)) == 1
    manifests = {(found["kind"], found["metadata"]["name"]): found for found in namespace.manifests("site")}
    [pod], [gateway] = (
        pods_of(manifests["StatefulSet", "site-usage-store"]),
        pods_of(manifests["Deployment", "site-gateway"]),
    )
    status, response = namespace.admit(pod)
    assert status == 201, response["message"]
    policy = manifests["NetworkPolicy", "site-usage-store"]["spec"]
    assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert policy["ingress"][0]["from"] == [{"podSelector": {"matchLabels": gateway["metadata"]["labels"]}}]


def test_your_own_valkey_is_read_from_a_secret_and_a_new_one_restarts_the_gateway(namespace):
    urls = ["valkey://:a%40$(B)@first", "valkeys://second:6380/1"]
    first, second = (rendered(namespace, {"store": {"url": url}}) for url in urls)
    assert base64.b64decode(first["Secret", "site-usage-store"]["data"]["url"]).decode() == urls[0]
    assert store_of(first) == {"valueFrom": {"secretKeyRef": {"name": "site-usage-store", "key": "url"}}}
    assert first["Deployment", "site-gateway"] != second["Deployment", "site-gateway"]
    own = rendered(namespace, {"store": {"existingSecret": "mine"}})
    assert store_of(own)["valueFrom"]["secretKeyRef"]["name"] == "mine"
    assert not [kind for kind, name in own if name == "site-usage-store"]
    in_settings = rendered(namespace, {"gateway": {"config": {"store": "valkey://mine"}}})
    assert not [kind for kind, name in in_settings if name == "site-usage-store"]


@pytest.mark.parametrize("gateway", [STORE_FILE_ON_A_CLAIM, DATA_ON_A_CLAIM], ids=["in the settings", "at /data"])
def test_a_store_file_on_a_claim_is_kept_and_has_one_pod_at_a_time(namespace, gateway):
    namespace.helm("install", "site", CHART)
    namespace.helm("upgrade", "site", CHART, values={"gateway": gateway})
    deployment = namespace.list("deployments", APPS)["site-gateway"]
    assert store_of({("Deployment", "site-gateway"): deployment}) is None
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    assert "site-usage-store" not in namespace.list("statefulsets", APPS)


def test_generated_values_are_kept_and_appear_only_in_their_secrets(namespace):
    def generated():
        return {place: secret(namespace, *place) for place in secrets_used(namespace.manifests("site"))}

    namespace.helm("install", "site", CHART, values=SCRAPED)
    first = generated()
    namespace.helm("upgrade", "site", CHART, values=SCRAPED | {"drainSeconds": 60})
    assert generated() == first
    assert first.keys() == GENERATED
    assert len(set(first.values())) == len(GENERATED)
    others = json.dumps([found for found in namespace.manifests("site") if found["kind"] != "Secret"])
    assert not [value for value in first.values() if value in others]
    assert not namespace.list("jobs", "apis/batch/v1")


def test_an_engine_key_in_the_values_is_not_replaced(namespace):
    [pod] = engine_pods(rendered(namespace, {"engines": {"env": {"VLLM_API_KEY": "mine"}}}).values())
    assert [each.get("value") for each in pod["spec"]["containers"][0]["env"] if each["name"] == "VLLM_API_KEY"] == [
        "mine"
    ]


def test_rendered_with_no_cluster_the_secrets_are_filled_in_once_by_a_job(namespace, tmp_path, monkeypatch):
    values = SCRAPED | {"apiKeys": {"existingSecret": "my-keys"}}
    manifests, cluster = rendered(namespace, values), namespace.cluster
    assert rendered(namespace, values) == manifests
    [job] = (found for (kind, _), found in manifests.items() if kind == "Job")
    assert ("Job", job["metadata"]["name"]) not in rendered(namespace, values | {"image": {"tag": "next"}})
    groups = {"Secret": "api/v1", "ServiceAccount": "api/v1", "Role": RBAC, "RoleBinding": RBAC, "Job": "apis/batch/v1"}
    for (kind, _), found in manifests.items():
        if kind in groups:
            cluster.create(namespace.path(f"{kind.lower()}s", groups[kind]), found)
    cluster.create(namespace.path("secrets"), {"metadata": {"name": "my-keys"}})
    [pod] = pods_of(job)
    assert namespace.admit(pod)[0] == 201

    path = namespace.path(f"serviceaccounts/{pod['spec']['serviceAccountName']}/token")
    (tmp_path / "token").write_text(cluster.request("POST", path, {"spec": {}})[1]["status"]["token"])
    (tmp_path / "namespace").write_text(namespace.name)
    shutil.copy(cluster.certificate, tmp_path / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    fill = runpy.run_path(CHART / "files/fill_secrets.py")["fill"]
    fill.__globals__["ACCOUNT"] = tmp_path

    def run_job():
        for argument in pod["spec"]["containers"][0]["args"]:
            fill(*argument.split("/"))
        return {secret(namespace, *place) for place in secrets_used(manifests.values())}

    assert len(first := run_job()) == len(GENERATED)
    assert run_job() == first
    with pytest.raises(HTTPError, match="403") as rejection:
        fill("my-keys", "keys")
    rejection.value.close()
