"""Qwen3-Omni at full size with random weights, on one H200: Patchbay through its gateway, beside stock vllm-omni."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.hopper.power import require_full_power
from benchmarks.speech import load, sessions
from serving.engine.ports import LOOPBACK
from serving.engine.processes import interpreter_environment
from serving.environments.builder import engine_python
from testkit.engines.jit_monitor import late_compilations
from testkit.engines.random_engine import ENVIRONMENT
from testkit.engines.standalone import running_engine
from testkit.terminal import PATCHBAY, running_stack, survivors

ROOT = Path(__file__).parents[2]
MODEL = "qwen3-omni"
# Streams, and replies for each.
LOADS = ((1, 8), (8, 4), (32, 5))
# Small KV caches, so that both servers fit on the GPU. The workload fills neither.
SHARED_GPU = ["--kv-cache-memory-bytes", "4G", "--gpu-memory-utilization", "0.2"]
# Stock's best profile. It names Triton for all experts, which cannot run NVFP4.
STOCK = ["--omni", "--deploy-config", "qwen3_omni_moe_mrv2_h200.yaml", "--served-model-name", MODEL]
STOCK += ["--stage-overrides", json.dumps({"0": {"moe_backend": "auto", "max_model_len": 32768}})]
STOCK += ["--stage-init-timeout", "1800", "--init-timeout", "3600"]


@contextlib.contextmanager
def patchbay_server(checkpoint, logs, flags=(), env=None):
    """Yields the gateway's URL, and the seconds until it was ready. Then reports the kernels compiled after that."""
    # Random weights fail the known answers.
    command = [*PATCHBAY, "up", MODEL, "--checkpoint", checkpoint, "--port", "{port}", "--guard", "off", "--", *flags]
    start = time.perf_counter()
    with running_stack(command, logs, ENVIRONMENT | dict(os.environ) | (env or {})) as stack:
        stack.wait_for(" is ready")
        processes = stack.descendants()
        yield stack.url, round(time.perf_counter() - start, 1)
        log = stack.engine_log(r"\S+")
        report("Warm-up", re.findall(r"The (\w+'s warm-up took .+)\.", log.read_text()))
        report("Compiled while serving", late_compilations(log, workers=3))
    # They hold GPU memory until they exit.
    survivors(processes)


def stock_server(python, checkpoint, logs):
    command = [python, "-P", Path(__file__).with_name("stock_serve.py"), "serve", checkpoint, *STOCK, *SHARED_GPU]
    environment = interpreter_environment(python, ENVIRONMENT | dict(os.environ))
    return running_engine(logs, [*command, "--host", LOOPBACK, "--port", "{port}"], environment)


def report(title, figures):
    print(f"{title}: {json.dumps(figures)}", flush=True)


def empty_caches(logs):
    caches = Path(tempfile.mkdtemp(dir=logs))
    names = ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    return {name: str(caches / name) for name in names} | {"PATCHBAY_ENGINE_PYTHON": str(engine_python("omni"))}


def time_starts(checkpoint, logs, env):
    """Starts the recipe with its own settings. The cold start's first load is the largest, which shows any stall."""
    for kind, streams in (("cold", LOADS[-1][0]), ("warm", 1)):
        with patchbay_server(checkpoint, logs, env=env) as (url, seconds):
            first = load.measure(url, MODEL, streams, 1, kind)
            report(f"A {kind} start", {"seconds": seconds, "the first load": first})


def compare(urls, rounds):
    for url in urls.values():
        for streams, _ in LOADS:
            load.measure(url, MODEL, streams, 1, "warm-up")
    for number in range(rounds):
        for streams, replies_each in LOADS:
            for name, url in urls.items():
                report(f"{name}, {streams} streams", load.measure(url, MODEL, streams, replies_each, number))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    require_full_power()
    logs = Path(tempfile.mkdtemp(prefix="patchbay-speech-"))
    print(f"The logs are in {logs}.", flush=True)
    with tempfile.TemporaryDirectory() as checkpoint:
        write = [engine_python("omni"), "-m", "testkit.checkpoints.speech_models", "full", checkpoint]
        subprocess.run(write, cwd=ROOT, check=True)
        caches = empty_caches(logs)
        time_starts(checkpoint, logs, caches)
        with (
            patchbay_server(checkpoint, logs, SHARED_GPU, caches) as (url, _),
            stock_server(engine_python("omni", stock=True), checkpoint, logs) as stock,
        ):
            compare({"Stock": stock.ready().url, "Patchbay": url}, arguments.rounds)
            report("Eight sessions", sessions.measure(url, MODEL, 8))


if __name__ == "__main__":
    main()
