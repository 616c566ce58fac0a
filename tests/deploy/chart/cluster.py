"""A real kube-apiserver and etcd on loopback. There are no controllers and no kubelet."""

import contextlib
import json
import secrets
import ssl
import urllib.error
import urllib.request

import yaml

from serving.engine.ports import reserved_port
from testkit.waiting import eventually
from tests.deploy.chart.crds import definitions
from tests.deploy.tools import ROOT, background, program, run

CHART = ROOT / "helm"
APPS = "apis/apps/v1"


class Cluster:
    def __init__(self, folder, port, token):
        self._url, self._token = f"https://127.0.0.1:{port}", token
        self.certificate = folder / "apiserver.crt"
        self.port, self._folder = port, folder
        server = {"server": self._url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").touch(mode=0o600)
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {self._token}", "content-type": kind}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with urllib.request.urlopen(
                request, context=ssl.create_default_context(cafile=self.certificate)
            ) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def create(self, path, body):
        status, response = self.request("POST", path, body)
        assert status == 201, response

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("GET", "/api/v1/namespaces/default")[0] == 200
        return False

    def scheduling(self):
        """Return a context manager that runs the real kube-scheduler."""
        command = [program("kube-scheduler"), f"--kubeconfig={self._folder / 'kubeconfig'}", "--secure-port=0"]
        return background([*command, "--leader-elect=false"], self._folder / "kube-scheduler.log")

    def namespace(self):
        """A new namespace that enforces the restricted Pod Security level."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return Namespace(self, name, self._folder)


class Namespace:
    def __init__(self, cluster, name, folder):
        self.cluster, self.name, self._folder = cluster, name, folder

    def helm(self, *arguments, values=None, check=True):
        options = ["--kubeconfig", self._folder / "kubeconfig", "--namespace", self.name]
        options += [] if values is None else ["--values", "-"]
        return run(program("helm"), *arguments, *options, input=yaml.safe_dump(values), check=check)

    def path(self, plural, group="api/v1"):
        return f"/{group}/namespaces/{self.name}/{plural}"

    def list(self, plural, group="api/v1"):
        items = self.cluster.request("GET", self.path(plural, group))[1]["items"]
        return {item["metadata"]["name"]: item for item in items}

    def manifests(self, release):
        """Everything in a release, hooks included."""
        texts = (self.helm("get", part, release).stdout for part in ("manifest", "hooks"))
        return [document for text in texts for document in yaml.safe_load_all(text) if document]

    def admit(self, pod):
        query = "?dryRun=All&fieldValidation=Strict"
        return self.cluster.request("POST", self.path("pods") + query, pod)


def rendered(namespace, values, release="site"):
    text = namespace.helm("template", release, CHART, values=values).stdout
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(text) if found}


def engine_pods(manifests):
    pods = [pod for manifest in manifests for pod in pods_of(manifest)]
    return [pod for pod in pods if pod["spec"]["containers"][0]["name"] == "engine"]


def pods_of(manifest):
    """Return the pods that a controller would create from a manifest."""
    spec = manifest.get("spec", {})
    if manifest["kind"] == "Pod":
        templates = [manifest]
    elif spec := spec.get("leaderWorkerTemplate", spec):
        templates = [spec[key] for key in ("template", "leaderTemplate", "workerTemplate") if key in spec]
    else:
        templates = []
    names = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", ())]
    claims = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in names]
    return [
        {
            "metadata": template["metadata"] | {"name": manifest["metadata"]["name"]},
            "spec": template["spec"] | {"volumes": template["spec"].get("volumes", []) + claims},
        }
        for template in templates
    ]


@contextlib.contextmanager
def running_cluster(folder):
    program("helm")
    with reserved_port() as client_port, reserved_port() as peer_port, reserved_port() as port:
        store, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    run("openssl", "genrsa", "-out", key, "2048")
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
    apiserver = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "allow-privileged": "true",  # so that it is Pod Security which rejects such a pod
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.96.0.0/16",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    with contextlib.ExitStack() as stack:
        for name, flags in {"etcd": etcd, "kube-apiserver": apiserver}.items():
            command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            process = stack.enter_context(background(command, folder / f"{name}.log"))
        cluster = Cluster(folder, port, token)
        eventually(lambda: cluster.is_ready() or process.poll() is not None, "kube-apiserver to start")
        assert process.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
        for definition in definitions():
            cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        yield cluster
