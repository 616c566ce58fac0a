"""Measures a light key's TTFT while another key saturates a real engine, against first-come-first-served order."""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.gateway.processes import free_port, gateway_running
from serving.engine.processes import ProcessGroup

SLOTS, HEAVY_CLIENTS, TOKENS = 4, 32, 16
TARGET = 3
# The light client's key, and the gateway's `replica-concurrency`. One key's requests stay in arrival order.
ARMS = {
    "first come": ("heavy", 512),
    "own key, in vLLM's queue": ("light", 512),
    "own key, in the gateway's queue": ("light", SLOTS),
}


async def measure_ttft(session: aiohttp.ClientSession, key: str, tokens: int) -> float:
    """Returns a request's TTFT in seconds, after reading its whole response."""
    body = {"prompt": f"{random.random()} is", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    headers = {"authorization": f"Bearer {key}"}
    if key == "heavy":  # which tries to jump the queue
        body["priority"], headers["x-vllm-priority"] = -100, "-100"
    started = time.monotonic()
    async with session.post("/v1/completions", json=body, headers=headers, raise_for_status=True) as response:
        await response.content.readline()
        waited = time.monotonic() - started
        await response.read()
        return waited


async def measure(url: str, key: str, samples: int) -> tuple[list[float], float]:
    """Returns the light client's TTFTs, and the heavy client's requests per second."""
    responses = 0

    async def heavy() -> None:
        nonlocal responses
        while True:
            # Unequal lengths, so that slots are freed one at a time.
            await measure_ttft(session, "heavy", random.randint(TOKENS // 2, TOKENS * 3 // 2))
            responses += 1

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with (
        aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session,
        asyncio.TaskGroup() as group,
    ):
        load = [group.create_task(heavy()) for _ in range(HEAVY_CLIENTS)]
        while responses < SLOTS:
            await asyncio.sleep(0.1)
        started, before, waits = time.monotonic(), responses, []
        for _ in range(samples):
            await asyncio.sleep(random.uniform(0.5, 1.5))
            waits.append(await measure_ttft(session, key, TOKENS))
        for task in load:
            task.cancel()
        return waits, (responses - before) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4, help="light requests in each turn")
    options = parser.parse_args()
    waits: dict[str, list[float]] = {arm: [] for arm in ARMS}
    rates: dict[str, list[float]] = {arm: [] for arm in ARMS}
    port = free_port()
    serve = [
        sys.executable,
        "-m",
        "serving.cli",
        "serve",
        "demo",
        "--port",
        str(port),
        "--",
        f"--max-num-seqs={SLOTS}",
    ]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="patchbay-bench-")))
        stack.enter_context(ProcessGroup(serve, os.environ | {"OMP_NUM_THREADS": "1"}, scratch / "engine.log"))
        for _, (arm, (key, slots)) in itertools.product(range(options.rounds), ARMS.items()):
            config = {
                "models": {"demo": {"replicas": f"http://127.0.0.1:{port}", "replica-concurrency": slots}},
                "keys": {"heavy": "heavy", "light": "light"},
                "timeouts": {"queue": 600},
            }
            with gateway_running(config, scratch, "/ready") as gateway:
                more, rate = asyncio.run(measure(gateway.url, key, options.samples))
            waits[arm] += more
            rates[arm].append(rate)
    medians = {arm: statistics.median(values) for arm, values in waits.items()}
    gains = {arm: medians["first come"] / median for arm, median in medians.items()}
    print(f"{'':34}{'median s':>10}{'worst s':>10}{'times shorter':>15}{'heavy requests/s':>17}")
    for arm, gain in gains.items():
        print(f"{arm:34}{medians[arm]:10.2f}{max(waits[arm]):10.2f}{gain:15.1f}{statistics.mean(rates[arm]):17.2f}")
    sys.exit(0 if all(gains[arm] >= TARGET for arm, (key, _) in ARMS.items() if key == "light") else 1)


if __name__ == "__main__":
    main()
