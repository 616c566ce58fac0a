"""Starts each gateway with one worker, in front of the same replicas."""

import contextlib
import ctypes
import json
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from serving.engine.http import try_get
from serving.engine.processes import ProcessGroup
from serving.gateway.config.key_schema import hash_of

KEY = "sk-benchmark-4f1c9a7e52d8"
MODEL = "bench"
BASELINE = "baseline"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _cpu_seconds(pid: int) -> float:
    """User and system time of all its threads. /proc has the same sum, in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


@dataclass
class GatewayProcess:
    name: str
    url: str
    group: ProcessGroup
    process: psutil.Process

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(_cpu_seconds(process.pid) for process in self._tree())

    def resident_mb(self) -> float:
        return sum(process.memory_info().rss for process in self._tree()) / 1e6


def _gateway(config: Path) -> list[str | Path]:
    return [sys.executable, "-P", "-m", "serving.cli", "gateway", "--config", config]


def _patchbay(replicas: list[str], config: Path) -> list[str | Path]:
    answers = {"confirmed": True, "prompts": [{"ask": "What is the capital of France?", "expect": "Paris"}]}
    limits = dict.fromkeys(["requests-per-minute", "tokens-per-minute", "tokens-per-month", "concurrency"], 10**12)
    key = {"hash": hash_of(KEY), "models": [MODEL], **limits}
    model = {"replicas": replicas, "known-answers": answers}
    config.write_text(json.dumps({"models": {MODEL: model}, "keys": {"bench": key}, "store": f"{config}.db"}))
    return _gateway(config)


def _vllm_router(replicas: list[str], peers: Path) -> list[str | Path]:
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    options = ["--policy", "round_robin", "--log-level", "error", *metrics]
    return [peers / "vllm-router/bin/vllm-router", "--worker-urls", *replicas, *options]


def _litellm(replicas: list[str], config: Path, peers: Path) -> list[str | Path]:
    targets = [{"model": f"hosted_vllm/{MODEL}", "api_base": f"{url}/v1", "api_key": "none"} for url in replicas]
    models = [{"model_name": MODEL, "litellm_params": target} for target in targets]
    config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": KEY}}))
    return [peers / "litellm/bin/litellm", "--config", config, "--num_workers", "1"]


@contextlib.contextmanager
def started(
    name: str, replicas: list[str], peers: Path, scratch: Path, baseline: Path | None
) -> Iterator[GatewayProcess]:
    config, port = scratch / f"{name}.yaml", free_port()
    source = {"PYTHONPATH": str(baseline)} if name == BASELINE else {}
    if name in ("patchbay", BASELINE):
        command = _patchbay(replicas, config)
    elif name == "vllm-router":
        command = _vllm_router(replicas, peers)
    else:
        command = _litellm(replicas, config, peers)
    # These keep LiteLLM from reaching for the network as it starts.
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with ProcessGroup(command, {**os.environ, **offline, **source}, scratch / f"{name}.log") as group:
        yield GatewayProcess(name, f"http://127.0.0.1:{port}", group, psutil.Process(group.pid))


@contextlib.contextmanager
def gateway_running(settings: Mapping[str, object], scratch: Path, until: str = "/health") -> Iterator[GatewayProcess]:
    """Run Patchbay's gateway with these settings, and yield once the path `until` responds."""
    port, deadline = free_port(), time.monotonic() + 900
    (config := scratch / f"{port}.yaml").write_text(json.dumps({"store": f"{port}.db", **settings}))
    with ProcessGroup([*_gateway(config), "--port", str(port)], os.environ, scratch / f"{port}.log") as group:
        while try_get("127.0.0.1", port, until) is None:
            if group.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{until} did not answer:\n{group.log_tail()}")
            time.sleep(0.2)
        yield GatewayProcess("patchbay", f"http://127.0.0.1:{port}", group, psutil.Process(group.pid))
