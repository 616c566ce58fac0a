"""Requests to an engine as the gateway sends them, with the key in VLLM_API_KEY if it has one."""

import http.client
import json
import os
import re
import secrets
from urllib.parse import urlsplit

import pytest


class MeteredCall:
    """One request with a usage id. It is sent on construction, and `read` waits for the response."""

    def __init__(self, url, path, body=None, **given):
        self.url, self.id = url, secrets.token_hex(8)
        headers = {f"x-patchbay-{name.replace('_', '-')}": value for name, value in given.items()}
        headers |= {"x-patchbay-usage-id": self.id, "content-type": "application/json"}
        headers["authorization"] = f"Bearer {os.environ.get('VLLM_API_KEY')}"
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
        content = None if body is None else json.dumps({"model": "demo"} | body)
        self.connection.request("GET" if body is None else "POST", path, content, headers)

    def read(self):
        with self.connection.getresponse() as response:
            self.status, self.headers, self.text = response.status, response.headers, response.read().decode()
        self.connection.close()
        assert self.headers["x-patchbay-engine"] == "1"
        return self

    def json(self):
        return json.loads(self.read().text)

    def usage(self, wait):
        return MeteredCall(self.url, f"/patchbay/usage/{self.id}?wait={wait}").json()

    def counts(self):
        usage = self.usage(120)
        assert usage["final"]
        return usage["prompt_tokens"], usage["output_tokens"], usage["cached_tokens"]

    def wait_for_output(self):
        for _ in range(5000):
            if (usage := self.usage(0.02)).get("output_tokens"):
                assert not usage["final"]
                return
        pytest.fail("Nothing was generated.")


def metric(url, name):
    text = MeteredCall(url, "/metrics").read().text
    return sum(float(value) for value in re.findall(rf"^vllm:{name}{{.*}} (.+)$", text, re.MULTILINE))
