"""Times `patchbay usage` on a year of 1,000 keys and on an empty ledger. Exits 1 if it takes a second or more."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.gateway.processes import free_port, gateway_running
from serving.gateway.accounts.accounting import open_store
from serving.gateway.accounts.store import Batch
from serving.gateway.config.schema import parse_store

KEYS, MODELS, DAYS, HOURS = 1000, 3, 365, 8
GROUPS = ("key", "model", "day", "key,model")


async def fill(location: str) -> None:
    """Each key uses one of the models in each of eight hours of every day."""
    store, rng = open_store(parse_store(location)), random.Random(0)
    for number in range(DAYS * HOURS):
        day, hour = divmod(number, HOURS)
        period = f"{datetime.now(UTC) - timedelta(days=day):%Y-%m-%d}T{hour:02}"
        rows = [
            (period, f"key-{key}", f"model-{rng.randrange(MODELS)}", [9, 9000, 4000, 900, 0, 0]) for key in range(KEYS)
        ]
        await store.sync("benchmark", [Batch("benchmark", number + 1, rows)], [], period[:10])
    await store.close()


def seconds(url: str, group: str, expected: str) -> float:
    command = [sys.executable, "-m", "serving.cli", "usage", "--url", url, "--by", group, "--since", f"{DAYS - 1}d"]
    started = time.monotonic()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if expected not in output:
        sys.exit(f"Expected {expected} in:\n{output[-500:]}")
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="the URL of an empty Valkey to fill, in place of a SQLite file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="patchbay-bench-") as folder:
        scratch = Path(folder)
        asyncio.run(fill(location := options.store or f"{scratch}/full.db"))
        if not options.store:
            print(f"The file has {Path(location).stat().st_size / 1e6:.0f} MB")
        config = {"models": {"m": {"replicas": f"http://127.0.0.1:{free_port()}"}}}
        with gateway_running(config, scratch) as empty, gateway_running(config | {"store": location}, scratch) as full:
            print(f"{'Seconds, median of seven':26}{'empty':>8}{'a year':>8}")
            slowest, requests = 0.0, f"{9 * KEYS * DAYS * HOURS:,}"
            for group in GROUPS:
                turns = [(seconds(empty.url, group, "Nothing"), seconds(full.url, group, requests)) for _ in range(7)]
                bare, year = map(statistics.median, zip(*turns, strict=True))
                print(f"--by {group:21}{bare:8.2f}{year:8.2f}")
                slowest = max(slowest, year)
    sys.exit(slowest >= 1)


if __name__ == "__main__":
    main()
