"""Times a decode step with five draft tokens on one rank of GLM-5.3's eight. It is not a run on eight GPUs.

Collectives are local copies on both sides, and no rank waits for another. Under expert parallelism this rank has an
average share of the tokens, and a real step waits for the busiest.
"""

import argparse
import json
import os
import time
from pathlib import Path

from benchmarks.hopper.compare import FOLDER
from benchmarks.hopper.kernel_times import kernel_report, profiler_flags
from benchmarks.hopper.power import require_full_power
from benchmarks.hopper.workloads import Workload, run
from benchmarks.pages import markdown_table
from serving.environments.builder import engine_python
from testkit.checkpoints.random_models import glm
from testkit.engines.random_engine import started

DRAFT_TOKENS, LAYERS, CACHE_GIB = 5, 78, 8
# Contexts pass the 2,048 tokens that attention selects, and use only tokens that this rank has embeddings for.
WORKLOADS = {users: Workload(users, 2100, 96, range(2000, 19_000)) for users in (1, 16, 64)}
# Microseconds for one all-reduce on eight H200s, by users: from ai-dynamo/aiconfigurator's table for vLLM 0.24
# (Apache-2.0). The last is interpolated between its 15 for 96 tokens and 440 for 8,192.
ALL_REDUCE_US = {1: 6.7, 16: 15, 64: 30}
ALL_REDUCES = 2 * LAYERS
DRAFT = {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS, "moe_backend": "triton"}
FLAGS = ("--worker-cls", "testkit.engines.one_rank_worker.Worker", "--speculative-config", json.dumps(DRAFT))
FLAGS += ("--kv-cache-dtype", "fp8", "--max-model-len", "32768", "--max-num-seqs", "64")
FLAGS += ("--max-num-batched-tokens", "4096", "--no-enable-prefix-caching")
FLAGS += ("--cudagraph-capture-sizes", *(str(users * each) for users in WORKLOADS for each in (1, DRAFT_TOKENS + 1)))
EXPERTS = {"sliced": (), "parallel": ("--enable-expert-parallel",)}
ENGINES = [f"{name}-{experts}" for name in ("stock", "patchbay") for experts in EXPERTS]


def rank_engine(name, checkpoint, logs, stock_python=None):
    contender, _, experts = name.partition("-")
    python = stock_python or engine_python(stock=True) if contender == "stock" else engine_python()
    flags = (*FLAGS, *EXPERTS[experts], *profiler_flags(logs / f"glm-{name}-traces"))
    return started(python, checkpoint, CACHE_GIB, flags, logs / f"glm-{name}.log")


def step_times(engine, rounds):
    """Milliseconds by users. A random draft model's tokens are all rejected, so each step streams one token."""
    run(engine.port, WORKLOADS[1].prompts("warm-up"), 8)
    return {
        users: min(run(engine.port, each.prompts(seed), each.output).milliseconds["step"] for seed in range(rounds))
        for users, each in WORKLOADS.items()
    }


def table(times):
    def cell(users, milliseconds):
        return f"{milliseconds:.1f} ({milliseconds + ALL_REDUCES * ALL_REDUCE_US[users] / 1000:.1f})"

    rows = [[name, *(cell(*each) for each in own.items())] for name, own in times.items()]
    return markdown_table(
        ["ms per step (with estimated all-reduces)", *(f"{users} users" for users in WORKLOADS)], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--rounds", type=int, default=2, help="the best counts")
    parser.add_argument("--stock-python", type=Path, help="default: Patchbay's stock engine")
    parser.add_argument("--logs", type=Path, default=FOLDER / "logs")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take a step's time")
    arguments = parser.parse_args()
    require_full_power()
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")
    (logs := arguments.logs.resolve()).mkdir(parents=True, exist_ok=True)
    checkpoint, times = glm(FOLDER / f"glm-{arguments.layers}", layers=arguments.layers, experts=256), {}
    for name in arguments.engines:
        with rank_engine(name, checkpoint, logs, arguments.stock_python) as engine:
            engine.wait(time.monotonic() + 1800)
            times[name] = step_times(engine, arguments.rounds)
            print(name, times[name], flush=True)
            for workload in WORKLOADS.values() if arguments.profile else ():
                print(*kernel_report(engine, logs / f"glm-{name}-traces", workload), sep="\n", flush=True)
    print(table(times))


if __name__ == "__main__":
    main()
