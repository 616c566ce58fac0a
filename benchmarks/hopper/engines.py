"""Throughput of whole engines, which are started side by side on one GPU and loaded in turn."""

import asyncio
import contextlib
import os
import random
import statistics
import time
from dataclasses import dataclass, replace

import aiohttp

from serving.engine.asking import fetch
from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import ProcessGroup, interpreter_environment

ROUNDS = 3
WARM_UP_TOKENS = 32
START_SECONDS = 1800
# vLLM's defaults otherwise. A cache of fixed size lets several engines start at once.
SHARING = ("--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", "10G", "--max-model-len", "16384")
# Weights, that cache, activations and CUDA graphs.
ENGINE_MIB = 34 * 1024
# Random weights would send every token to the same experts.
ENVIRONMENT = {
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Workload:
    """Its figure is output tokens a second, or input tokens where there is one output token."""

    streams: int
    input: int
    output: int


WORKLOADS = {
    "One stream, 128 in, 256 out": Workload(1, 128, 256),
    "8 streams, 128 in, 256 out": Workload(8, 128, 256),
    "32 streams, 32 in, 256 out": Workload(32, 32, 256),
    "64 streams, 1,024 in, 256 out": Workload(64, 1024, 256),
    "256 streams, 128 in, 128 out": Workload(256, 128, 128),
    "32 prompts of 8,000": Workload(32, 8000, 1),
}


@dataclass(frozen=True)
class Engine:
    process: ProcessGroup
    port: int

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if fetch(LOOPBACK, self.port, "/health") is not None:
                return
            time.sleep(1)
        raise RuntimeError(f"An engine did not start:\n{self.process.log_tail()}")


@contextlib.contextmanager
def started(python, checkpoint, log, flags=()):
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, "--load-format", "dummy"]
    command += [*SHARING, *flags]
    environment = interpreter_environment(python, os.environ | ENVIRONMENT)
    with (
        reserved_port() as port,
        ProcessGroup([*command, "--host", LOOPBACK, "--port", str(port)], environment, log) as process,
    ):
        yield Engine(process, port)


async def tokens_per_second(engine, workload):
    # New prompts each time, so that the prefix cache has none of them.
    prompts = [random.choices(range(1000), k=workload.input) for _ in range(workload.streams)]
    settings = {"max_tokens": workload.output, "ignore_eos": True, "temperature": 0}
    # aiohttp would otherwise hold back all but 100 streams.
    connector = aiohttp.TCPConnector(limit=workload.streams)
    address = f"http://{LOOPBACK}:{engine.port}"
    async with aiohttp.ClientSession(address, connector=connector, raise_for_status=True) as client:

        async def usage(prompt):
            async with client.post("/v1/completions", json=settings | {"prompt": prompt}) as reply:
                return (await reply.json())["usage"]

        start = time.perf_counter()
        usages = await asyncio.gather(*map(usage, prompts))
        seconds = time.perf_counter() - start
    return sum(usage["prompt_tokens" if workload.output == 1 else "completion_tokens"] for usage in usages) / seconds


def compare(engines, workloads=WORKLOADS):
    """For each workload and engine, the median of several rounds after a short one that warms up."""

    def in_turn(workload):
        return {name: asyncio.run(tokens_per_second(engine, workload)) for name, engine in engines.items()}

    for title, workload in workloads.items():
        in_turn(replace(workload, output=min(workload.output, WARM_UP_TOKENS)))
        rounds = [in_turn(workload) for _ in range(ROUNDS)]
        rates = {name: [round(each[name], 1) for each in rounds] for name in engines}
        yield {"workload": title} | {name: statistics.median(rates[name]) for name in engines} | {"rounds": rates}
