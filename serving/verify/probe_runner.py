"""Runs the probes on a vLLM installation, without changing it."""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from serving.catalog.suggestions import suggest
from serving.engine.hardware import visible_devices
from serving.engine.run_in_engine import EngineCrashError, run_in_engine
from serving.errors import UsageError
from serving.messages.probes import Needs, Presence, ProbeRequest
from serving.patching.installation import find_installation
from serving.verify.probe_list import Probe, all_probes

# A probe takes seconds. The timeout is for one that hangs, and leaves a GPU probe time to compile a kernel.
_PROBE_TIMEOUT_SECONDS = 600
_MAX_WORKERS = 4


@dataclass(frozen=True)
class ProbeResult:
    """One probe's result. `skipped` means that it needs a GPU or vllm-omni, which is missing."""

    name: str
    verdict: Presence
    detail: str
    skipped: bool = False


def probe_names() -> list[str]:
    return [probe.name for probe in all_probes()]


def select_probes(only: Collection[str] | None) -> list[Probe]:
    for name in only or ():
        if name not in probe_names():
            raise UsageError(f"There is no probe '{name}'. {suggest(name, probe_names())}")
    return [probe for probe in all_probes() if only is None or probe.name in only]


def run_probes(python: Path, only: Collection[str] | None = None) -> list[ProbeResult]:
    """Run all probes, or the named ones, under this interpreter."""
    return run_probes_on({"vllm": python, "omni": python, "gpu": python}, select_probes(only))


def run_probes_on(pythons: Mapping[Needs, Path], probes: Sequence[Probe]) -> list[ProbeResult]:
    """Run each probe under the interpreter given for what it needs."""
    if not find_installation(pythons["vllm"], "vllm"):
        raise UsageError(f"{pythons['vllm']} has no vLLM. Name the interpreter of the environment that vLLM runs in.")
    groups = {needs: [probe for probe in probes if probe.needs == needs] for needs in pythons}
    # Importing vllm-omni monkeypatches vLLM, so the groups never share a process.
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(_run_group, pythons[needs], needs, group) for needs, group in groups.items() if group]
        results = {result.name: result for group in running for result in group.result()}
    return [results[probe.name] for probe in probes]


def _run_group(python: Path, needs: Needs, probes: Sequence[Probe]) -> list[ProbeResult]:
    if reason := _skip_reason(python, needs):
        return [ProbeResult(probe.name, Presence.NOT_APPLICABLE, reason, skipped=True) for probe in probes]
    request: ProbeRequest = {
        "probes": {probe.name: probe.target for probe in probes},
        "needs": needs,
        "workers": 1 if needs == "gpu" else min(_MAX_WORKERS, len(os.sched_getaffinity(0))),
        "seconds": _PROBE_TIMEOUT_SECONDS,
    }
    try:
        findings = run_in_engine(python, "probes.runner", request, timeout=_PROBE_TIMEOUT_SECONDS * (len(probes) + 1))
    except EngineCrashError as crash:
        return [ProbeResult(probe.name, Presence.COULD_NOT_RUN, str(crash)) for probe in probes]
    return [ProbeResult(name, Presence(verdict), detail) for name, (verdict, detail) in findings.items()]


def _skip_reason(python: Path, needs: Needs) -> str | None:
    if needs == "gpu" and not visible_devices(os.environ):
        return "it needs a GPU"
    if needs == "omni" and not find_installation(python, "vllm-omni"):
        return "it needs vllm-omni"
    return None
