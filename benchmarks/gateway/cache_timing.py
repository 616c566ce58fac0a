"""Checks that latency does not reveal one key's prompts to another, on a real engine under `patchbay up`."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.gateway.processes import free_port
from serving.engine.http import try_get
from serving.engine.processes import ProcessGroup

KEYS = {
    "owner": {"key": "owner", "cache-group": "legal"},
    "peer": {"key": "peer", "cache-group": "legal"},
    "other": {"key": "other"},
}
WRONG, RIGHT, SHARED = (
    "Another key, a wrong guess",
    "Another key, the right guess",
    "A key of the group, the right guess",
)
MAX_DIFFERENCE = 0.2


def complete(port: int, key: str, prompt: list[int]) -> tuple[float, int]:
    """Returns the latency of a one-token completion, and its cached tokens."""
    body = json.dumps({"prompt": prompt, "max_tokens": 1}).encode()
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    started = time.perf_counter()
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)
    ) as response:
        details = json.load(response)["usage"]["prompt_tokens_details"]
    return time.perf_counter() - started, details["cached_tokens"] if details else 0


def measure(port: int, tokens: int, rounds: int) -> dict[str, list[tuple[float, int]]]:
    rng = random.Random(0)
    results: dict[str, list[tuple[float, int]]] = {WRONG: [], RIGHT: [], SHARED: []}
    for _ in range(rounds):
        secret, guess = ([rng.randrange(100, 250) for _ in range(tokens)] for _ in range(2))
        complete(port, "owner", secret)
        arms = [(WRONG, "other", guess), (RIGHT, "other", secret), (SHARED, "peer", secret)]
        for name, key, prompt in rng.sample(arms, len(arms)):
            results[name].append(complete(port, key, prompt))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("up", nargs="*", default=["demo"], help="the arguments of `patchbay up`, after --")
    options = parser.parse_args()
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="patchbay-bench-") as scratch:
        (keys := Path(scratch, "keys.yaml")).write_text(json.dumps({"keys": KEYS}))
        environment = os.environ | {"PATCHBAY_API_KEYS_FILE": str(keys), "PATCHBAY_DATA": scratch}
        command = [sys.executable, "-m", "serving.cli", "up", "--port", str(port), *options.up]
        with ProcessGroup(command, environment, Path(scratch, "log")) as up:
            while " is ready" not in up.log_tail() or try_get("127.0.0.1", port, "/ready") is None:
                if up.poll() is not None:
                    sys.exit(up.log_tail())
                time.sleep(0.5)
            results = measure(port, options.tokens, options.rounds)
    print(f"{'':38}{'median ms':>10}{'min':>10}{'max':>10}{'cached tokens':>15}")
    medians = {}
    for name, samples in results.items():
        times = [1000 * seconds for seconds, _ in samples]
        medians[name], cached = statistics.median(times), max(cached for _, cached in samples)
        print(f"{name:38}{medians[name]:10.1f}{min(times):10.1f}{max(times):10.1f}{cached:15}")
    saved = medians[WRONG] - medians[SHARED]
    sys.exit(0 if abs(medians[WRONG] - medians[RIGHT]) < MAX_DIFFERENCE * saved else 1)


if __name__ == "__main__":
    main()
