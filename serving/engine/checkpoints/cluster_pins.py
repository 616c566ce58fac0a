"""Revision pins that a model's pods share in a ConfigMap. The first pod to resolve a revision sets it for all."""

import hashlib
import json
import os
import ssl
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import msgspec

from serving.engine.checkpoints.hub import Hub
from serving.engine.checkpoints.revisions import RevisionPin, current_commit, decode_pin, is_commit, newest_commit
from serving.errors import EngineError

CONFIG_MAP, GENERATION = "PATCHBAY_PINS_CONFIGMAP", "PATCHBAY_PINS_GENERATION"
ACCOUNT = Path("/var/run/secrets/patchbay")

_TIMEOUT_SECONDS = 30


class ClusterPins:
    """Each generation after 0 starts from the hub's newest commits. Earlier ones are kept for a rollback."""

    def __init__(self, name: str, generation: int) -> None:
        self._name, self._generation = name, generation

    def commit(self, repository: str, revision: str | None, hub: Hub) -> str:
        if is_commit(revision := revision or "main"):
            return revision
        key = f"{self._generation}.{hashlib.sha256(f'{repository}@{revision}'.encode()).hexdigest()[:16]}"
        config_map = self._request("GET")
        while key not in config_map.get("data", {}):
            resolve = newest_commit if self._generation and not hub.offline else current_commit
            pin = msgspec.json.encode(RevisionPin(1, repository, revision, resolve(repository, revision, hub))).decode()
            # With resourceVersion set, the patch is rejected if another pod has written since the read.
            metadata = {"resourceVersion": config_map["metadata"]["resourceVersion"]}
            config_map = self._request("PATCH", {"metadata": metadata, "data": {key: pin}})
        return decode_pin(config_map["data"][key], f"the key {key} of the ConfigMap {self._name}").commit

    def _request(self, method: str, body: object = None) -> Any:
        """Send a request to the Kubernetes API, and return the ConfigMap's state after it."""
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        try:
            namespace, token = ((ACCOUNT / name).read_text().strip() for name in ("namespace", "token"))
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
            url = f"{server}/api/v1/namespaces/{namespace}/configmaps/{self._name}"
            request = Request(url, json.dumps(body).encode() if body else None, headers, method=method)
            # Proxy variables are meant for the hub, so they are ignored here.
            tls = HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
            with build_opener(ProxyHandler({}), tls).open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except OSError as error:
            if isinstance(error, HTTPError):
                error.close()
                if error.code == 409 and method == "PATCH":
                    return self._request("GET")
            raise EngineError(
                f"Cannot use the ConfigMap {self._name}, in which this model's pods agree on a commit: {error}. "
                "Let the pod reach the Kubernetes API, or set `revision` to a commit and `sharePins` to false."
            ) from None
