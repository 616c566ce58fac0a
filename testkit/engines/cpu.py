"""Real engines on the CPU, with fault injection."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from serving.engine.health import wait_until_healthy
from serving.engine.http import http_request
from serving.engine.ports import LOOPBACK
from serving.engine.processes import ProcessGroup

START_SECONDS = 1500


class Engine:
    def __init__(self, log, port, command, environment):
        self.port, self.url = port, f"http://{LOOPBACK}:{port}"
        self.process = ProcessGroup(command, environment, log)

    def ready(self):
        deadline = time.monotonic() + START_SECONDS
        assert wait_until_healthy(self.process, LOOPBACK, self.port, deadline=deadline), self.process.log_tail()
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
        def inject(name):
            body = json.dumps({"method": "inject", "args": [name]}).encode()
            status, response = http_request(LOOPBACK, self.port, "/collective_rpc", timeout=600, json=body)
            assert status == 200, response

        self.ready()
        inject(fault)
        try:
            yield
        finally:
            inject("none")
