"""Times a warm start against stock vLLM's, a restart and a model swap, on one GPU with random weights."""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.stack.stamped_logs import stamped_logs
from serving.catalog.paths import home
from serving.engine.health import wait_until_healthy
from serving.engine.phases import start_phase
from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.environments.builder import engine_python
from testkit.checkpoints.random_models import qwen3_thinker_text
from testkit.client import first_token_seconds
from testkit.terminal import PATCHBAY, running_stack, survivors

RECORD = Path(__file__).with_name("starts.json")
GPU = "h200"
OPTIONS = {"load-format": "dummy", "max-model-len": 16384}
# Neither flag is in the key of the compile cache. Sleep mode is.
SMALL_CACHE = ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "2G"]
ENGINES = ("stock", "patchbay", "sleeper")
SWAPS = 10
SPARE_SECONDS = 20
_POLL_SECONDS = 0.05


def recipe_for(checkpoint, name):
    settings = {"checkpoint": str(checkpoint), "options": OPTIONS, "gpus": {GPU: {}}}
    (file := checkpoint.with_name(f"{name}.yaml")).write_text(json.dumps(settings))
    return file


def command_of(engine, checkpoint, port):
    if engine != "stock":
        command = [*PATCHBAY, "serve", recipe_for(checkpoint, engine), "--port", str(port), "--"]
        return [*command, *(["--enable-sleep-mode"] if engine == "sleeper" else [])], os.environ
    python = engine_python(stock=True)
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, "--host", LOOPBACK]
    command += [f"--{name}={value}" for name, value in (OPTIONS | {"port": port}).items()]
    return command, interpreter_environment(python, os.environ)


def timed_start(engine, checkpoint, logs, flags=()):
    """Start an engine, and return the seconds spent in each phase until /health returns 200."""
    with reserved_port() as port:
        command, environment = command_of(engine, checkpoint, port)
        phases, phase, last = {}, "importing", time.perf_counter()

        def record_phase():
            nonlocal phase, last
            now = time.perf_counter()
            phases[phase], last = phases.get(phase, 0) + now - last, now
            phase = start_phase(process.log_lines()) or phase

        with ProcessGroup([*command, *flags], environment, logs / f"{engine}-{port}.log") as process:
            healthy = wait_until_healthy(process, LOOPBACK, port, interval=_POLL_SECONDS, on_poll=record_phase)
            assert healthy, process.log_tail()
            processes = psutil.Process(process.pid).children(recursive=True)
    # They hold GPU memory until they exit.
    assert not survivors(processes)
    phases = {name: round(seconds, 1) for name, seconds in (phases | {"all": sum(phases.values())}).items()}
    print(engine, phases, flush=True)
    return phases


def fill_caches(engines, checkpoint, logs):
    with ThreadPoolExecutor() as threads:
        starts = {each: threads.submit(timed_start, each, checkpoint, logs, SMALL_CACHE) for each in engines}
    return {engine: start.result()["all"] for engine, start in starts.items()}


def measure_starts(engines, checkpoint, logs):
    return {engine: timed_start(engine, checkpoint, logs) for engine in engines if engine != "sleeper"}


@contextlib.contextmanager
def up(names, checkpoint, logs):
    command = [*PATCHBAY, "up", *(recipe_for(checkpoint, name) for name in names), "--port", "{port}"]
    with running_stack(command, logs) as stack:
        runs = home() / "runs" / stack.url.rpartition(":")[2]
        runs.mkdir(parents=True, exist_ok=True)
        (logs / "run").symlink_to(runs)
        stack.wait_for(f"{names[0]} is ready")
        yield stack
        processes = stack.descendants()
    assert not survivors(processes)


def restart_seconds(stack, name):
    """Kill the engine core, and return the seconds until the next first token."""
    core = stack.engine_core(name)
    print(f"Killing the core at {time.time():.2f}", flush=True)
    core.kill()
    return round(first_token_seconds(stack.url, name), 1)


def measure_restart(_, checkpoint, logs):
    with up(["a"], checkpoint, logs) as stack:
        time.sleep(SPARE_SECONDS)
        return restart_seconds(stack, "a")


def measure_swaps(_, checkpoint, logs):
    with up(["a", "b"], checkpoint, logs) as stack:
        began = time.monotonic()
        waits = [round(first_token_seconds(stack.url, name), 2) for name in "ba" * (SWAPS // 2 + 1)]
        print("Swaps:", waits, flush=True)
        time.sleep(max(0, began + SPARE_SECONDS - time.monotonic()))
        restart = restart_seconds(stack, "a")
    # A first sleep also allocates the host's memory.
    later = waits[2:]
    return {"first": waits[0], "median": round(statistics.median(later), 2), "most": max(later), "restart": restart}


PARTS = {"cold": fill_caches, "restart": measure_restart, "starts": measure_starts, "swaps": measure_swaps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="cold fills the caches, in 25 GB for each engine")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="for cold and starts")
    parser.add_argument("--layers", type=int, default=48, help="fewer, for a GPU with little free memory")
    parser.add_argument("--logs", type=Path, help="a folder for each part's logs, with a time on every line")
    parser.add_argument("--profile", action="store_true", help="also keep samples of Patchbay's stacks there")
    parser.add_argument("--into", type=Path, default=RECORD)
    arguments = parser.parse_args()
    kept = (arguments.logs or Path(tempfile.mkdtemp(prefix="patchbay-starts-"))).absolute()
    kept.mkdir(parents=True, exist_ok=True)
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP=LOOPBACK)
    if arguments.profile:
        paths = [Path(__file__).with_name("sampler"), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(START_SAMPLES=str(kept), PYTHONPATH=os.pathsep.join(map(str, paths)))
    # A fixed path, since it is a part of the key of vLLM's compile cache.
    checkpoint = qwen3_thinker_text(Path(tempfile.gettempdir(), "patchbay-bench-starts", f"qwen3-{arguments.layers}"))
    # Otherwise stock would build its Triton kernels again in its second start, and be warm only in the third.
    os.environ.setdefault("TRITON_CACHE_DIR", str(checkpoint.with_name("triton")))
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": arguments.layers}))
    record = json.loads(arguments.into.read_text()) if arguments.into.exists() else {}
    for name in arguments.only or PARTS:
        log = kept / f"{name}-{time.time():.0f}.txt"
        with tempfile.TemporaryDirectory() as logs, stamped_logs(Path(logs), log):
            record[name] = PARTS[name](arguments.engines, checkpoint, Path(logs))
        print(name, record[name], f"Log: {log}", flush=True)
        arguments.into.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
