"""Imports vLLM once, then does one dry load for each line that `serving.preflight.session` sends."""

import dataclasses
import gc
import json
import os
import tempfile
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from serving.in_engine.dry_load.forks import in_forks
from serving.in_engine.fake_gpu.meta import StandInGapError, driver, host
from serving.messages.dry_load import DryLoadJob, DryLoadResult, GpuSpec, Problem, SessionRequest


def answer(request: SessionRequest) -> None:
    # The imports make millions of objects that never die, and collecting would copy their pages in every fork.
    gc.disable()
    card = GpuSpec(**request["card"]) if request["card"] else None
    host.install(Path(tempfile.mkdtemp()), request["without"])
    if request["stock"]:
        _leave_out_own_plugins()
    driver.load_empty_libcuda()
    if card:
        driver.install(card)
    from serving.in_engine.dry_load.loader import DryLoader

    deployments = DryLoader(card, omni=request["omni"])
    gc.freeze()
    with Path(request["jobs"]).open() as jobs, Path(request["outcomes"]).open("w") as outcomes:
        for line in jobs:
            job = DryLoadJob(**json.loads(line))
            try:
                [outcome] = in_forks([partial(deployments.load, job)], job.seconds)
            except StandInGapError as error:
                outcome = DryLoadResult(
                    problems=[Problem(kind="not-simulated", severity="unknown", message=str(error))]
                )
            print(json.dumps(dataclasses.asdict(outcome)), file=outcomes, flush=True)


def _leave_out_own_plugins() -> None:
    """A stock engine that was made by undoing the patches still has Patchbay's plugins beside it."""
    installed = entry_points()
    plugins = [
        plugin for group in installed.groups if group.startswith("vllm") for plugin in installed.select(group=group)
    ]
    os.environ.setdefault("VLLM_PLUGINS", ",".join(p.name for p in plugins if not p.module.startswith("serving.")))
