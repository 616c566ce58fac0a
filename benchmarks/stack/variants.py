"""Compares ways to serve one model on one GPU, such as two checkouts or two attention backends, on random weights.

A variant is NAME=COMMAND, where COMMAND runs `patchbay` and may end in `-- FLAGS` for vLLM.
"""

import argparse
import contextlib
import json
import os
import shlex
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.hopper.power import require_full_power
from benchmarks.hopper.workloads import WORKLOADS, Workload, run
from benchmarks.stack.logprobs import logprob_differences
from benchmarks.stack.starts import recipe_for
from serving.engine.ports import reserved_port
from testkit.checkpoints import random_models
from testkit.engines.cpu import Engine
from testkit.engines.random_engine import ENVIRONMENT, RANDOM_WEIGHTS

ROOT = Path(__file__).parents[2]
# A fixed path, since a checkpoint's is a part of the key of vLLM's compile cache.
FOLDER = Path(tempfile.gettempdir(), "patchbay-bench-variants")
WARM_UP_TOKENS = 12


@dataclass(frozen=True)
class Model:
    write: Callable
    cache_gib: int
    """The KV cache size, small enough to leave memory for the other variants."""
    long_streams: int
    weights: tuple = ("--load-format", "dummy")
    """vLLM's own dummy weights give every token the same experts, which will do to compare attention."""

    @property
    def loads(self):
        short = {title: each for title, each in WORKLOADS.items() if each.streams <= 32 and each.output > 1}
        return short | {
            f"{self.long_streams} streams, 8,000 in, 256 out": Workload(self.long_streams, 8000, 256),
            "8 prompts of 8,000": Workload(8, 8000, 1),
        }


# All but the first are shipped recipes.
MODELS = {
    "qwen": Model(random_models.qwen3_thinker_text, 4, 4, RANDOM_WEIGHTS),
    "gemma-4": Model(random_models.gemma, 5, 4, RANDOM_WEIGHTS),
    "llama-4": Model(random_models.llama, 3, 32),
    "nemotron-3": Model(random_models.nemotron, 14, 16),  # a Mamba state for each of 1,024 sequences
}


@dataclass(frozen=True)
class Variant:
    name: str
    command: list
    flags: list


def parse_variant(text):
    name, _, command = text.partition("=")
    command, _, flags = command.partition(" -- ")
    return Variant(name, shlex.split(command), shlex.split(flags))


@contextlib.contextmanager
def serving(model, variants, logs):
    """Start all variants at once. Yield their ports, and each one's seconds to /health and then to a first response."""
    checkpoint = MODELS[model].write(FOLDER / model)
    recipe = [recipe_for(checkpoint, model)] if model == "qwen" else [model, "--checkpoint", checkpoint]
    # Only the worker's extension comes from here, so that every variant draws the same weights.
    (extensions := FOLDER / "path").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (extensions / "testkit").symlink_to(ROOT / "testkit")
    environment = ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": str(extensions)}
    flags = [
        *MODELS[model].weights,
        "--gpu-memory-utilization=0.02",
        f"--kv-cache-memory-bytes={MODELS[model].cache_gib}G",
    ]
    begun = time.perf_counter()

    def timed(engine):
        ready = engine.ready() and time.perf_counter()
        run(engine.port, Workload(1, 128, 2).prompts(ready), 2)
        return {"start": round(ready - begun, 1), "first reply": round(time.perf_counter() - ready, 2)}

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        engines = {}
        for variant in variants:
            port = stack.enter_context(reserved_port())
            words = [*variant.command, "serve", *recipe, "--port", port, "--", *flags, *variant.flags]
            log = logs / f"{model}-{variant.name}-{port}.log"
            # Two releases would overwrite each other's cached model info, which takes ten seconds to rebuild.
            own = {"VLLM_CACHE_ROOT": str(FOLDER / f"cache-{variant.name}")}
            engines[variant.name] = Engine(log, port, list(map(str, words)), environment | own)
            stack.enter_context(engines[variant.name].process)
        times = dict(zip(engines, threads.map(timed, engines.values()), strict=True))
        yield {name: engine.port for name, engine in engines.items()}, times


def warm_up(model, ports):
    """Each variant's longest TTFT in milliseconds, which shows a kernel that is compiled while a request waits."""
    short = [workload.shortened(WARM_UP_TOKENS) for workload in MODELS[model].loads.values()]
    return {
        name: max(run(port, each.prompts("warm-up"), each.output).milliseconds["first"] for each in short)
        for name, port in ports.items()
    }


def rates(model, ports, rounds):
    """Return each round's throughput in tokens/s, by workload and variant. The variants are interleaved."""
    found = {title: {name: [] for name in ports} for title in MODELS[model].loads}
    for title, workload in MODELS[model].loads.items():
        for number in range(rounds):
            for name, port in ports.items():
                found[title][name].append(run(port, workload.prompts(number), workload.output).rate)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("variants", nargs="+", type=parse_variant, metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    require_full_power()
    logs = Path(tempfile.mkdtemp(prefix="patchbay-variants-"))
    print(f"The engines' logs are in {logs}.", flush=True)
    with serving(arguments.model, arguments.variants, logs) as (ports, cold):
        found = {"cold": cold, "longest TTFT": warm_up(arguments.model, ports)}
        found["logprob differences"] = logprob_differences(ports)
        found["rates"] = rates(arguments.model, ports, arguments.rounds)
    with serving(arguments.model, arguments.variants, logs) as (_, warm):
        print(json.dumps(found | {"warm": warm}, indent=1))


if __name__ == "__main__":
    main()
