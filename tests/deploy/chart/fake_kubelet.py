"""A fake kubelet: runs a pod's container under Docker, with the ConfigMaps and Secrets in the cluster."""

import base64
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from testkit.waiting import eventually
from tests.deploy.chart.cluster import pods_of
from tests.deploy.tools import run

BATCH = "apis/batch/v1"


def expand(text, env):
    """Expand `$(NAME)` and `$$`, as Kubernetes does in commands and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text)


class FakeKubelet:
    def __init__(self, namespace, folder):
        self._namespace, self._folder = namespace, folder
        self.containers = []
        self.logs = {}

    def start(self, pod):
        """Start a pod, under the name of each Service that selects it. Returns the container's name."""
        spec, namespace = pod["spec"], self._namespace.name
        [container] = spec["containers"]
        name = f"{namespace}-{len(self.containers)}"
        self.containers.append(name)
        security, env = spec["securityContext"], self._environment(container)
        options = [f"--user={security['runAsUser']}", f"--group-add={security['fsGroup']}", "--cap-drop=ALL"]
        options += ["--security-opt=no-new-privileges", f"--network={namespace}", "--pull=never"]
        options += ["--read-only"] * container["securityContext"]["readOnlyRootFilesystem"]
        options += [f"--env={variable}={value}" for variable, value in env.items()]
        options += [f"--publish=127.0.0.1::{port['containerPort']}" for port in container.get("ports", ())]
        for service, found in self._namespace.list("services").items():
            if found["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                options += [f"--network-alias={service}", f"--network-alias={service}.{namespace}.svc"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        options += [
            self._mount(pod["metadata"]["name"], name, volumes[mount["name"]], mount, security["runAsUser"])
            for mount in container["volumeMounts"]
        ]
        words = [expand(word, env) for word in [*container.get("command", ()), *container["args"]]]
        options += [f"--entrypoint={words.pop(0)}"] if "command" in container else []
        run("docker", "run", "--detach", "--name", name, *options, container["image"], *words)
        return name

    def _secret(self, name):
        data = self._namespace.list("secrets").get(name, {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _environment(self, container):
        env = {}
        for variable in container.get("env", ()):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                if (secret := self._secret(source["name"])) or not source["optional"]:
                    env[variable["name"]] = secret[source["key"]]
            else:
                env[variable["name"]] = expand(variable["value"], env)
        return env

    def _mount(self, pod_name, name, volume, mount, user):
        if "configMap" in volume:
            files = self._namespace.list("configmaps")[volume["configMap"]["name"]]["data"]
        elif "secret" in volume:
            files = self._secret(volume["secret"]["secretName"])
        elif volume.get("emptyDir", {}).get("medium") == "Memory":
            return f"--shm-size={volume['emptyDir']['sizeLimit'].removesuffix('i')}"
        elif "persistentVolumeClaim" in volume and "store" in pod_name:
            # It must outlive a restart of the container.
            (folder := self._folder / f"{name}-{volume['name']}").mkdir()
            folder.chmod(0o777)
            return f"--volume={folder}:{mount['mountPath']}"
        else:
            return f"--tmpfs={mount['mountPath']}:exec,uid={user}"  # writable, as fsGroup makes it
        (folder := self._folder / f"{name}-{volume['name']}").mkdir(mode=0o755)
        for file, text in files.items():
            (folder / file).write_bytes(text.encode())
        return f"--volume={folder}:{mount['mountPath']}:ro"

    def _succeeds(self, manifest):
        [pod] = pods_of(manifest)
        name = self.start(pod)
        status = run("docker", "wait", name).stdout.strip()
        self.logs[manifest["metadata"]["name"]] = run("docker", "logs", name).output
        return status == "0"

    def helm(self, *arguments, **options):
        """Run helm, and run the Jobs and Pods that it waits for."""
        seen = set()

        def run_new_pods():
            for kind, plural, group in (("Job", "jobs", BATCH), ("Pod", "pods", "api/v1")):
                for name, found in self._namespace.list(plural, group).items():
                    if found["metadata"]["uid"] not in seen:
                        seen.add(found["metadata"]["uid"])
                        status = {"status": _status(kind, self._succeeds(found | {"kind": kind}))}
                        path = f"{self._namespace.path(plural, group)}/{name}/status"
                        code, response = self._namespace.cluster.request("PATCH", path, status)
                        assert code == 200, response
            return running.done()

        with ThreadPoolExecutor() as pool:
            running = pool.submit(self._namespace.helm, *arguments, "--timeout=15m", **options)
            eventually(run_new_pods, "helm", timeout=1500)
            return running.result()


def _status(kind, succeeded):
    if kind == "Pod":
        return {"phase": "Succeeded" if succeeded else "Failed"}
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    states = ("SuccessCriteriaMet", "Complete") if succeeded else ("FailureTarget", "Failed")
    conditions = [{"type": state, "status": "True"} for state in states]
    ending = {"succeeded": 1, "completionTime": now} if succeeded else {"failed": 1}
    return {"startTime": now, "conditions": conditions, **ending}


@contextlib.contextmanager
def fake_kubelet(namespace, folder):
    node = FakeKubelet(namespace, folder)
    run("docker", "network", "create", namespace.name)
    try:
        yield node
    finally:
        run("docker", "rm", "--force", "--volumes", *node.containers, check=False)
        run("docker", "network", "rm", namespace.name)
