"""Compares the gateway's CPU and memory with vllm-router's and LiteLLM's. Exits 1 if a target is missed."""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.gateway.bodies import chat
from benchmarks.gateway.processes import BASELINE, KEY, GatewayProcess, free_port, started
from serving.engine.processes import ProcessGroup

NAMES = ("patchbay", "vllm-router", "litellm")
SIZES = {"1 KB": 1_000, "100 KB": 100_000, "2 MB": 2_000_000}
CHUNK, MEMORY = "chunk", "MB at 200 streams"
CLIENTS, STREAMS, CHUNKS = 16, 200, 150
# (measurement, peer, the maximum ratio of Patchbay's figure to the peer's)
TARGETS = [
    ("1 KB", "vllm-router", 2.0),
    ("1 KB", "litellm", 1 / 40),
    ("100 KB", "vllm-router", 1.5),
    ("2 MB", "vllm-router", 1.5),
    (CHUNK, "vllm-router", 1.3),
    *((label, BASELINE, 1.05) for label in (*SIZES, CHUNK)),
]
MEMORY_TARGET = 100
TRIM_SECONDS = 2.5  # The gateway returns freed memory to the system about every two seconds.

Figures = dict[str, dict[str, list[float]]]


def session_for(gateway: GatewayProcess) -> aiohttp.ClientSession:
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    return aiohttp.ClientSession(gateway.url, headers=headers, connector=aiohttp.TCPConnector(limit=0))


async def post(session: aiohttp.ClientSession, body: bytes, expected: bytes) -> None:
    async with session.post("/v1/chat/completions", data=aiohttp.BytesPayload(body)) as response:
        if expected not in (text := await response.read()):
            raise aiohttp.ClientError(f"{response.url} answered {response.status}: {text[-300:]!r}")


async def wait_until_serving(gateway: GatewayProcess) -> None:
    deadline = time.monotonic() + 600
    async with session_for(gateway) as session:
        while gateway.group.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(aiohttp.ClientError):
                return await post(session, chat(1000, 0), b"Paris")
            await asyncio.sleep(0.5)
    sys.exit(f"{gateway.name} did not start:\n{gateway.group.log_tail()}")


async def cost_per_request(gateway: GatewayProcess, bodies: list[bytes], seconds: float) -> float:
    next_body, done = itertools.cycle(bodies), 0

    async def client(until: float) -> None:
        nonlocal done
        while time.monotonic() < until:
            await post(session, next(next_body), b"Paris")
            done += 1

    async with session_for(gateway) as session:
        await asyncio.gather(*(client(time.monotonic() + seconds / 5) for _ in range(CLIENTS)))
        before, done = gateway.cpu_seconds(), 0
        await asyncio.gather(*(client(time.monotonic() + seconds) for _ in range(CLIENTS)))
        return (gateway.cpu_seconds() - before) / done * 1e6


async def cost_per_chunk(gateway: GatewayProcess) -> tuple[float, float]:
    """Returns CPU microseconds per chunk, with stream setup and teardown amortized, and peak resident MB."""
    bodies = [chat(1000, seed, max_tokens=CHUNKS, stream=True) for seed in range(STREAMS)]
    async with session_for(gateway) as session:
        before, resident = gateway.cpu_seconds(), 0.0
        streams = asyncio.gather(*(post(session, body, b"[DONE]") for body in bodies))
        while not streams.done():
            await asyncio.wait([streams], timeout=0.5)
            resident = max(resident, gateway.resident_mb())
        await streams
        return (gateway.cpu_seconds() - before) / (STREAMS * CHUNKS) * 1e6, resident


async def measure(gateways: list[GatewayProcess], rounds: int, seconds: float) -> Figures:
    """The gateways take turns within each round, so that a change in the machine's load falls on all."""
    figures: Figures = {gateway.name: defaultdict(list) for gateway in gateways}
    bodies = {label: [chat(size, seed) for seed in range(CLIENTS)] for label, size in SIZES.items()}
    for gateway in gateways:
        await wait_until_serving(gateway)
    # A shared core's speed varies more over time than two commits differ, so a baseline is loaded simultaneously.
    turns = [gateways] if BASELINE in figures else [[gateway] for gateway in gateways]
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        for label, turn in itertools.product(SIZES, turns):
            costs = await asyncio.gather(*(cost_per_request(each, bodies[label], seconds) for each in turn))
            for gateway, cost in zip(turn, costs, strict=True):
                figures[gateway.name][label].append(cost)
        if BASELINE in figures:  # With peers, another gateway's turn comes between the large bodies and the streams.
            await asyncio.sleep(TRIM_SECONDS)
        for turn in turns:
            for gateway, costs in zip(turn, await asyncio.gather(*map(cost_per_chunk, turn)), strict=True):
                for label, figure in zip((CHUNK, MEMORY), costs, strict=True):
                    figures[gateway.name][label].append(figure)
        turns.reverse()  # so that none is always the first, or always follows the same load
    return figures


def report(figures: Figures) -> bool:
    columns = [*SIZES, CHUNK, MEMORY]
    summary = {
        name: {label: max(values) if label == MEMORY else statistics.median(values) for label, values in row.items()}
        for name, row in figures.items()
    }
    print(f"\nCPU microseconds, median of the rounds\n{'':12}" + "".join(f"{label:>19}" for label in columns))
    for name, row in summary.items():
        print(f"{name:12}" + "".join(f"{row[label]:19,.0f}" for label in columns))
    print("\nPatchbay's share: the median of the rounds' ratios, and their range")
    held = []
    for label, peer, limit in TARGETS:
        if peer in figures:
            pairs = zip(figures["patchbay"][label], figures[peer][label], strict=True)
            ratios = [ours / theirs for ours, theirs in pairs]
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            held.append(check(f"{label}, as a share of {peer}", statistics.median(ratios), limit, spread))
    held.append(check(MEMORY, summary["patchbay"][MEMORY], MEMORY_TARGET))
    return all(held)


def check(what: str, figure: float, limit: float, spread: str = "") -> bool:
    print(f"{what:36}{figure:8.3f}  {spread:16}limit {limit:<6g} {'holds' if figure <= limit else 'MISSED'}")
    return figure <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder with the peers' environments")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of load for each request size")
    parser.add_argument("--without", choices=NAMES[1:], action="append", default=[], help="leave out a peer")
    parser.add_argument("--baseline", type=Path, help="another checkout of Patchbay, to measure in place of the peers")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "serving/gateway").is_dir():
        parser.error(f"{options.baseline} is not a checkout of Patchbay")
    ports = [str(free_port()) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="patchbay-bench-")))
        fake_replicas = [sys.executable, Path(__file__).with_name("fake_replicas.py"), *ports]
        stack.enter_context(ProcessGroup(fake_replicas, os.environ, scratch / "replicas.log"))
        replicas = [f"http://127.0.0.1:{port}" for port in ports]
        names = [NAMES[0], BASELINE] if options.baseline else [name for name in NAMES if name not in options.without]
        gateways = [
            stack.enter_context(started(name, replicas, options.peers, scratch, options.baseline)) for name in names
        ]
        figures = uvloop.run(measure(gateways, options.rounds, options.seconds))
    sys.exit(0 if report(figures) else 1)


if __name__ == "__main__":
    main()
