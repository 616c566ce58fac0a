"""An engine on random weights, started so that others can share its GPU."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from serving.engine.health import wait_until_healthy
from serving.engine.http import http_request
from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.errors import EngineError

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # For /collective_rpc.
    "VLLM_SERVER_DEV_MODE": "1",
    # Without FlashInfer's prebuilt kernels, each takes minutes to compile. Greedy streams do not use the sampler.
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
RANDOM_WEIGHTS = ("--load-format", "dummy", "--worker-extension-cls", "testkit.engines.random_worker.RouterRecorder")


@dataclass(frozen=True)
class Engine:
    process: ProcessGroup
    port: int

    def wait(self, deadline):
        if not wait_until_healthy(self.process, LOOPBACK, self.port, deadline=deadline, interval=1):
            raise EngineError("it did not start")

    def post(self, route, **body):
        status, reply = http_request(LOOPBACK, self.port, route, timeout=120, json=json.dumps(body).encode())
        if status != 200:
            raise EngineError(f"{route} answered {status}")
        return reply

    def call_worker(self, method):
        return json.loads(self.post("/collective_rpc", method=method))["results"][0]


@contextlib.contextmanager
def started(python, checkpoint, cache_gib, flags, log):
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, *RANDOM_WEIGHTS]
    # With a fixed KV cache size, the utilization only sets how much memory must be free at the start.
    command += ["--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(int(cache_gib * 2**30))]
    command += flags
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    environment = interpreter_environment(python, ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": path})
    with (
        reserved_port() as port,
        ProcessGroup([*command, "--host", LOOPBACK, "--port", str(port)], environment, log) as process,
    ):
        yield Engine(process, port)
