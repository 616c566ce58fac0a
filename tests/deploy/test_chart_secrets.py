"""The chart's keys, tokens and usage store, against a real kube-apiserver."""

import base64
import json

import pytest

from serving.catalog.documents import load_document
from serving.gateway.config.schema import KeysFile
from tests.deploy.cluster import APPS, CHART, engine_pods, pods_of, rendered

pytestmark = pytest.mark.deploy


def secret(namespace, name, key):
    return base64.b64decode(namespace.list("secrets")[name]["data"][key]).decode()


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
    assert [found["metadata"]["generation"] for found in workloads.values()] == [1, 1]


def test_existing_secrets_and_claims_are_used_as_they_are(namespace):
    values = {"apiKeys": {"existingSecret": "my-keys"}, "hubToken": {"existingSecret": "my-token"}}
    manifests = rendered(namespace, values | {"cache": {"existingClaim": "shared"}})
    assert "Secret" not in {kind for kind, _ in manifests}
    assert '"secretName": "my-keys"' in json.dumps(manifests["Deployment", "site-gateway"])
    [pod] = engine_pods(manifests.values())
    assert pod["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "my-token"
    caches = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if volume["name"] == "cache"]
    assert caches == [{"claimName": "shared"}]


def store_of(manifests):
    [container] = manifests["Deployment", "site-gateway"]["spec"]["template"]["spec"]["containers"]
    return {found.pop("name"): found for found in container["env"]}.get("PATCHBAY_STORE")


def test_the_charts_valkey_is_admitted_and_keeps_its_password_and_claim(namespace):
    assert "--set store.valkey.enabled=true" in namespace.helm("install", "site", CHART).stdout
    passwords = []
    for size in ("1Gi", "2Gi"):
        done = namespace.helm("upgrade", "site", CHART, values={"store": {"valkey": {"enabled": True, "size": size}}})
        assert "store.valkey" not in done.stdout
        passwords.append(secret(namespace, "site-usage-store", "password"))
    assert passwords[0] == passwords[1]
    manifests = {(found["kind"], found["metadata"]["name"]): found for found in namespace.manifests("site")}
    [pod], [gateway] = (
        pods_of(manifests["StatefulSet", "site-usage-store"]),
        pods_of(manifests["Deployment", "site-gateway"]),
    )
    status, reply = namespace.admit(pod)
    assert status == 201, reply["message"]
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
    assert store_of(rendered(namespace, {"store": None})) is None
