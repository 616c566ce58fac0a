"""Which kernels a running engine spends its GPU time in, by vLLM's own use of torch's profiler."""

import asyncio
import json
import re
import urllib.request
from collections import Counter
from dataclasses import replace

from benchmarks.hopper.engines import WORKLOADS, tokens_per_second
from serving.engine.ports import LOOPBACK

LISTED = 12


def profiler_flags(folder):
    extras = ("torch_profiler_with_stack", "torch_profiler_use_gzip", "torch_profiler_dump_cuda_time_total")
    settings = {"profiler": "torch", "torch_profiler_dir": str(folder), "ignore_frontend": True}
    return "--profiler-config", json.dumps(settings | dict.fromkeys(extras, False))


def _tell(engine, route):
    urllib.request.urlopen(f"http://{LOOPBACK}:{engine.port}/{route}", b"").close()


def _kernels(engine, folder, workload):
    _tell(engine, "start_profile")
    asyncio.run(tokens_per_second(engine, workload))
    _tell(engine, "stop_profile")
    (trace,) = folder.glob("*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    trace.unlink()
    return sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])


def _own_times(kernels):
    """Milliseconds by name. A kernel that starts early is charged only from the end of the one before it."""
    times, busy_until = Counter(), 0
    for kernel in kernels:
        start, busy_until = max(kernel["ts"], busy_until), max(kernel["ts"] + kernel["dur"], busy_until)
        name = re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", kernel["name"])
        times[name] += (busy_until - start) / 1000
    return times


def kernel_times(engine, folder):
    """Of each workload, cut short so that its trace stays small."""
    for title, workload in WORKLOADS.items():
        short = replace(workload, streams=2) if workload.output == 1 else replace(workload, output=24)
        times = _own_times(_kernels(engine, folder, short))
        lines = [f"  {took:8.1f} ms {took / times.total():4.0%} {name}" for name, took in times.most_common(LISTED)]
        yield "\n".join([f"{title}: {times.total():.0f} ms", *lines])
