"""Imports vLLM once, then runs a dry load for each job that `serving.preflight.session` sends."""

import dataclasses
import gc
import json
import os
import tempfile
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from serving.in_engine.dry_load.forks import in_forks
from serving.in_engine.fake_gpu.meta import NotSimulatedError, driver, host
from serving.messages.dry_load import DryLoadJob, DryLoadResult, GpuSpec, Problem, SessionRequest


def answer(request: SessionRequest) -> None:
    # The imports create millions of long-lived objects. A GC pass would copy their pages in every fork.
    gc.disable()
    gpu = GpuSpec(**request["gpu"]) if request["gpu"] else None
    host.install(Path(tempfile.mkdtemp()), request["without"])
    if request["stock"]:
        _disable_patchbay_plugins()
    driver.load_empty_libcuda()
    if gpu:
        driver.install(gpu)
    from serving.in_engine.dry_load.loader import DryLoader

    deployments = DryLoader(gpu, omni=request["omni"])
    gc.freeze()
    with Path(request["jobs"]).open() as jobs, Path(request["outcomes"]).open("w") as outcomes:
        for line in jobs:
            job = DryLoadJob(**json.loads(line))
            try:
                [outcome] = in_forks([partial(deployments.load, job)], job.seconds)
            except NotSimulatedError as error:
                outcome = DryLoadResult(
                    problems=[Problem(kind="not-simulated", severity="unknown", message=str(error))]
                )
            print(json.dumps(dataclasses.asdict(outcome)), file=outcomes, flush=True)


def _disable_patchbay_plugins() -> None:
    """Disables Patchbay's plugins, which are still installed when stock vLLM is an overlay on a patched engine."""
    installed = entry_points()
    plugins = [
        plugin for group in installed.groups if group.startswith("vllm") for plugin in installed.select(group=group)
    ]
    os.environ.setdefault("VLLM_PLUGINS", ",".join(p.name for p in plugins if not p.module.startswith("serving.")))
