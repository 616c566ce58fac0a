"""Sets each listed Secret key to a random value, unless it is set already. Arguments: SECRET/KEY..."""

import json
import os
import secrets
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def request(method: str, name: str, body: object = None) -> Any:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace, token = ((ACCOUNT / file).read_text().strip() for file in ("namespace", "token"))
    url = f"{server}/api/v1/namespaces/{namespace}/secrets/{name}"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt")))
    with opener.open(
        Request(url, json.dumps(body).encode() if body else None, headers, method=method), None, 30
    ) as response:
        return json.load(response)


def fill(name: str, key: str) -> None:
    secret = request("GET", name)
    if key not in secret.get("data", {}):
        # With a resourceVersion, the patch is rejected if another Job has written since, and the pod restarts.
        metadata = {"resourceVersion": secret["metadata"]["resourceVersion"]}
        request("PATCH", name, {"metadata": metadata, "stringData": {key: secrets.token_hex(20)}})
        print(f"Generated '{key}' in the Secret {name}.")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        fill(*argument.split("/"))
