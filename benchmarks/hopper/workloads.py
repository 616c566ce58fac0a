"""The workloads, and the client that times one on a running engine."""

import asyncio
import json
import math
import random
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise

import aiohttp

from serving.engine.ports import LOOPBACK

# Plain words in each model's vocabulary.
TOKENS = range(2000, 100_000)
# All streams share the engine's steps, so a few suffice for ITL. An event per token would measure the API server.
WATCHED_STREAMS = 16
ROUND_SECONDS = 120


@dataclass(frozen=True)
class Workload:
    """Its throughput counts output tokens, or input tokens if there is only one output token."""

    streams: int
    input: int
    output: int
    tokens: range = field(default=TOKENS, repr=False)

    def shortened(self, output):
        return replace(self, streams=3) if self.output == 1 else replace(self, output=min(self.output, output))

    def prompts(self, seed):
        draw = random.Random(f"{self} {seed}")
        return [draw.choices(self.tokens, k=self.input) for _ in range(self.streams)]


WORKLOADS = {
    "One stream, 128 in, 256 out": Workload(1, 128, 256),
    "8 streams, 128 in, 256 out": Workload(8, 128, 256),
    "32 streams, 32 in, 256 out": Workload(32, 32, 256),
    "64 streams, 1,024 in, 256 out": Workload(64, 1024, 256),
    "256 streams, 128 in, 128 out": Workload(256, 128, 128),
    "32 prompts of 8,000": Workload(32, 8000, 1),
}


@dataclass(frozen=True)
class Round:
    rate: float
    milliseconds: dict
    outputs: list


async def _events(client, body):
    """Returns each SSE event with its arrival time. Parsing is left until the timing has ended."""
    async with client.post("/v1/completions", data=body, headers={"Content-Type": "application/json"}) as reply:
        return [(time.perf_counter(), line) async for line in reply.content if line.startswith(b"data: {")]


async def _send_all(port, bodies):
    options = {
        # aiohttp would otherwise hold back all but 100 streams.
        "connector": aiohttp.TCPConnector(limit=len(bodies)),
        "timeout": aiohttp.ClientTimeout(ROUND_SECONDS),
        # The first event repeats the prompt's ids.
        "read_bufsize": 2**20,
    }
    async with aiohttp.ClientSession(f"http://{LOOPBACK}:{port}", raise_for_status=True, **options) as client:
        start = time.perf_counter()
        return start, await asyncio.gather(*(_events(client, body) for body in bodies))


def _tokens(events):
    choices = (choice for _, line in events for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()))
    return [token for choice in choices for token in choice["token_ids"]]


def _percentile(seconds, share):
    return round(1000 * sorted(seconds)[math.ceil(share * len(seconds)) - 1], 2)


def run(port, prompts, output):
    """Sends all the prompts at once."""
    stride = math.ceil(len(prompts) / WATCHED_STREAMS)
    settings = {"max_tokens": output, "ignore_eos": True, "temperature": 0, "stream": True, "return_token_ids": True}
    bodies = [
        # vLLM sends a first token at once, whatever the interval.
        json.dumps(settings | {"prompt": prompt, "stream_interval": output if number % stride else 1}).encode()
        for number, prompt in enumerate(prompts)
    ]
    start, streams = asyncio.run(_send_all(port, bodies))
    outputs = [_tokens(events) for events in streams]
    if short := sum(len(tokens) != output for tokens in outputs):
        raise ValueError(f"{short} of {len(prompts)} streams did not get their {output} tokens")
    milliseconds = {"first": _percentile([events[0][0] - start for events in streams], 0.99)}
    if gaps := [after[0] - before[0] for events in streams[::stride] for before, after in pairwise(events)]:
        milliseconds |= {"between": _percentile(gaps, 0.99), "step": _percentile(gaps, 0.5)}
    seconds = max(events[-1][0] for events in streams) - start
    return Round(round(sum(map(len, prompts if output == 1 else outputs)) / seconds, 1), milliseconds, outputs)
