"""The init container's command, with its service account's token, against a real kube-apiserver and a mock hub."""

import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.engine.checkpoints import cluster_pins
from serving.engine.checkpoints.hub import Hub
from serving.engine.checkpoints.revisions import known_commit
from serving.errors import EngineError
from tests.deploy.chart.cluster import CHART, engine_pods, pods_of, rendered

pytestmark = pytest.mark.deploy

CHECKED = {"check": {"enabled": True}}


def values(**more):
    return {"gpu": "h200", "recipes": {"mine": {"checkpoint": "org/model", "replicas": 2, **more}}}


@pytest.fixture
def start_pod(namespace, hub, tmp_path, monkeypatch):
    """Starts a pod with an empty cache, unless it is to keep one. Returns the commit that its engine would serve."""
    hub.add("model", {"config.json": {}, "model.safetensors": "weights"})
    _, response = namespace.cluster.request("POST", namespace.path("serviceaccounts/default/token"), {"spec": {}})
    (tmp_path / "token").write_text(response["status"]["token"])
    (tmp_path / "namespace").write_text(namespace.name)
    shutil.copy(namespace.cluster.certificate, tmp_path / "ca.crt")
    monkeypatch.setattr(cluster_pins, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.cluster.port))
    monkeypatch.setenv("PATCHBAY_PINS", str(tmp_path / "pins"))

    def start(*, keep_cache=False):
        for folder in [tmp_path / "pins"] + [constants.HF_HUB_CACHE] * (not keep_cache):
            shutil.rmtree(folder, ignore_errors=True)
        [pod] = engine_pods(namespace.manifests("site"))
        [init] = pod["spec"]["initContainers"]
        env = {each["name"]: each["value"] for each in init["env"] if each["name"].startswith("PATCHBAY_PINS_")}
        CliRunner().invoke(build_app(), [*init["command"][1:], *init["args"]], env=env, catch_exceptions=False)
        assert list((tmp_path / "pins").rglob("main.json"))
        return known_commit("org/model", None)

    return start


def test_pods_keep_one_commit_through_upgrades_until_it_is_updated(namespace, hub, start_pod, tmp_path):
    snapshot_download("org/model")
    first = hub.main("model")
    hub.push("model")
    namespace.helm("install", "site", CHART, values=values())
    assert start_pod(keep_cache=True) == first
    namespace.helm("upgrade", "site", CHART, "--no-hooks", values=values(flags=["--seed=1"]) | CHECKED)
    assert start_pod() == first
    [check] = (pods_of(each)[0] for each in namespace.manifests("site") if each["kind"] == "Job")
    [item] = check["spec"]["volumes"][-1]["configMap"]["items"]
    written = namespace.list("configmaps")["site-mine-pins"]["data"][item["key"]]
    assert (tmp_path / "pins" / item["path"]).read_text() == written

    namespace.helm("upgrade", "site", CHART, values=values(hubUpdate=1))
    assert start_pod(keep_cache=True) == (second := hub.main("model"))
    hub.push("model")
    assert start_pod() == second
    namespace.helm("rollback", "site")
    assert start_pod() == first


def test_of_two_pods_that_start_together_the_first_to_write_decides(namespace, hub, start_pod, monkeypatch):
    namespace.helm("install", "site", CHART, values=values())

    def overtaken(*_):
        monkeypatch.setattr(cluster_pins, "current_commit", resolve)
        start_pod()
        return "f" * 40

    resolve = cluster_pins.current_commit
    monkeypatch.setattr(cluster_pins, "current_commit", overtaken)
    assert cluster_pins.ClusterPins("site-mine-pins", 0).commit("org/model", None, Hub()) == hub.main("model")
    with pytest.raises(EngineError, match="403"):
        cluster_pins.ClusterPins("site-config", 0).commit("org/model", None, Hub())


def test_the_engine_shares_the_pins_and_not_the_token(namespace):
    for pod in engine_pods(rendered(namespace, {"gpu": "h200", "recipes": {"glm-5.3-bf16": {}}}).values()):
        [init], [engine] = pod["spec"]["initContainers"], pod["spec"]["containers"]
        *shared, token = init["volumeMounts"]
        assert (engine["volumeMounts"], token["mountPath"]) == (shared, str(cluster_pins.ACCOUNT))
        assert {"name": "PATCHBAY_PINS", "value": shared[-1]["mountPath"]} in engine["env"]
    alone = rendered(namespace, values(sharePins=False))
    assert ("Role", "site-mine-pins") not in alone
    assert "initContainers" not in engine_pods(alone.values())[0]["spec"]
