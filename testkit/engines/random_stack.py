"""`patchbay up` of a shipped recipe on random weights."""

import contextlib
import json
import os
import re
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from serving.engine.hardware import visible_devices
from testkit.terminal import PATCHBAY, engine_of, running_stack

needs_hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not any(device.capability == (9, 0) for device in visible_devices(os.environ)), reason="needs a Hopper GPU"
    ),
]
HOPPER_EXPERTS = "NVFP4 experts run on Patchbay's Hopper kernels."
HOPPER_DENSE = "Dense NVFP4 layers run on Patchbay's Hopper kernels."
FUSED_LAYERS = "Decoder layers run on Patchbay's fused Hopper kernels."
FUSED_MOE = "MoE blocks run on Patchbay's fused Hopper kernels."
FUSED_DRAFT = "Draft layers run on Patchbay's fused Hopper kernels."
# Little enough memory to share the GPU.
SMALL = ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "2G", "--max-model-len", "4096"]
SMALL += ["--max-num-seqs", "64"]


@dataclass
class Served:
    client: openai.OpenAI
    log: Path

    def _request_engine(self, path, body=None):
        url, headers = engine_of(self.log)
        request = urllib.request.Request(url + path, body, headers | {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    def engine_metric(self, name):
        return float(re.search(rf"^{name}\S* (\S+)", self._request_engine("/metrics"), re.MULTILINE)[1])

    def text_of(self, token_ids):
        return json.loads(self._request_engine("/detokenize", json.dumps({"tokens": token_ids}).encode()))["prompt"]


def serving_random_weights(recipe, folder, *flags, env=None):
    return serving_checkpoint(recipe, folder, "--load-format", "dummy", *flags, env=env)


@contextlib.contextmanager
def serving_checkpoint(recipe, folder, *flags, env=None):
    # Random weights fail the known answers.
    command = [*PATCHBAY, "up", recipe, "--checkpoint", folder, "--port", "{port}", "--guard", "off"]
    with running_stack([*command, "--", *flags], folder, os.environ | (env or {})) as stack:
        stack.wait_for(" is ready")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
            yield Served(client, Path(re.search("Log: (.+)", stack.output)[1]))
