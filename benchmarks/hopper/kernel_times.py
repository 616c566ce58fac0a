"""Which kernels a running engine spends its GPU time in, by vLLM's own use of torch's profiler."""

import json
import re
from collections import Counter

from benchmarks.hopper.workloads import run

LISTED = 16
STEPS = 16


def profiler_flags(folder):
    extras = ("torch_profiler_with_stack", "torch_profiler_use_gzip", "torch_profiler_dump_cuda_time_total")
    settings = {"profiler": "torch", "torch_profiler_dir": str(folder), "ignore_frontend": True}
    return "--profiler-config", json.dumps(settings | dict.fromkeys(extras, False))


def _kernels(engine, folder, workload):
    prompts = workload.prompts("profile")
    engine.post("/start_profile")
    run(engine.port, prompts, workload.output)
    engine.post("/stop_profile")
    (trace,) = folder.glob("*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    trace.unlink()
    return sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])


def _name(kernel):
    return re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", kernel["name"])[:80]


def _own_times(kernels):
    """Milliseconds by name. A kernel that starts early under PDL is charged from the end of the previous one."""
    times, busy_until = Counter(), 0
    for kernel in kernels:
        start, busy_until = max(kernel["ts"], busy_until), max(kernel["ts"] + kernel["dur"], busy_until)
        times[_name(kernel)] += (busy_until - start) / 1000
    return times


def kernel_report(engine, folder, workload):
    """Yields its lines. The workload is shortened to keep the trace small."""
    kernels = _kernels(engine, folder, short := workload.shortened(STEPS))
    times, launches = _own_times(kernels), Counter(map(_name, kernels))
    yield f"{short}: {times.total():.0f} ms in {len(kernels):,} launches"
    for name, took in times.most_common(LISTED):
        yield f"  {took:8.1f} ms {took / times.total():4.0%} {launches[name]:6} {name}"


def kernel_times(engine, folder, workloads):
    for workload in filter(engine.config.runs, workloads.values()):
        yield from kernel_report(engine, folder, workload)
