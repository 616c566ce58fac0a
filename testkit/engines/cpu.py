"""Real engines on the CPU, in which a fault can be planted."""

import contextlib
import json
import os
import sys
from pathlib import Path

from serving.engine.http import http_request, try_get
from serving.engine.ports import LOOPBACK
from serving.engine.processes import ProcessGroup
from testkit.waiting import eventually

START_SECONDS = 1500


class Engine:
    def __init__(self, log, port, command, environment):
        self.port, self.url = port, f"http://{LOOPBACK}:{port}"
        self.process = ProcessGroup(command, environment, log)

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.process.log_tail()
            return try_get(LOOPBACK, self.port, "/health") is not None

        eventually(answers, "the engine", START_SECONDS)
        return self


class CpuEngine(Engine):
    def __init__(self, log, port, recipe, options=(), flags=(), threads=1, tool_parser="hermes"):
        command = [sys.executable, "-m", "serving.cli", "serve", recipe, "--port", str(port), *options, "--"]
        command += ["--worker-extension-cls", "testkit.engines.fault_injection.FaultInjector"]
        command += ["--enable-auto-tool-choice", "--tool-call-parser", tool_parser, *flags]
        environment = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
        environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(Path(__file__).parents[2])}
        super().__init__(log, port, command, os.environ | environment)

    @contextlib.contextmanager
    def with_fault(self, fault):
        def plant(name):
            body = json.dumps({"method": "plant", "args": [name]}).encode()
            status, reply = http_request(LOOPBACK, self.port, "/collective_rpc", timeout=600, json=body)
            assert status == 200, reply

        self.ready()
        plant(fault)
        try:
            yield
        finally:
            plant("none")
