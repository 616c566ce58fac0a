"""`patchbay report`."""

import os
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.options import (
    CheckpointOption,
    GpuCountOption,
    GpuOption,
    ProbeOption,
    RecipeArgument,
    RevisionOption,
    SweepOption,
    TakesVllmFlags,
    VllmOption,
    build_overrides,
    print_warnings,
)


def report(
    context: typer.Context,
    recipe: RecipeArgument,
    gpu: GpuOption = None,
    gpu_count: GpuCountOption = None,
    checkpoint: CheckpointOption = None,
    revision: RevisionOption = None,
    output: Annotated[Path | None, typer.Option(dir_okay=False, help="Default: a new file in this folder.")] = None,
    sweep: SweepOption = True,
    only: ProbeOption = None,
    vllm: VllmOption = None,
) -> None:
    """Test a recipe on this host's GPUs, and write a report to share. Exit 0: pass, 1: fail, 3: unknown."""
    from dataclasses import replace

    from serving.catalog.recipes import load_recipe
    from serving.engine.checkpoints.pinned_plan import pin_plan
    from serving.engine.hardware import choose_gpu
    from serving.engine.host_checks import check_launch
    from serving.engine.launch import Launch
    from serving.engine.launch_warnings import launch_warnings
    from serving.engine.ports import LOOPBACK, reserved_port
    from serving.evaluation.host_report import HostReport
    from serving.preflight.deployment import Deployment
    from serving.stack.placement import place
    from serving.verify.probe_runner import select_probes

    select_probes(only)  # reject a misspelt name before starting anything
    loaded = load_recipe(recipe)
    overrides = build_overrides(context, checkpoint, revision, gpu_count, vllm)
    [placement] = place([loaded], gpu, 1, overrides)
    print_warnings(placement.plan, launch_warnings(loaded, placement.plan, gpu, overrides))
    gpu_profile, _ = choose_gpu(loaded, gpu, os.environ)
    # Check the layout that this host's GPUs allow, which may not be the preferred one.
    overrides = replace(overrides, gpu_count=placement.plan.gpu_count or None)
    deployment = Deployment(
        reference=recipe, recipe=loaded, gpu=gpu_profile, gpu_spelling=gpu_profile.name, overrides=overrides
    )
    path = output or Path(f"patchbay-report-{loaded.name}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    with reserved_port() as port:
        launch = Launch(plan=placement.plan, devices=placement.replicas[0], host=LOOPBACK, port=port)
        check_launch(launch)
        launch = replace(launch, plan=pin_plan(launch.plan, typer.echo), api_key=secrets.token_hex())
        status = HostReport(deployment, launch, path, typer.echo).run(only, sweep=sweep and not only)
    typer.echo(f"Wrote {path}, and sent nothing. It holds the engine's log, so read it before you share it.")
    raise typer.Exit(status)


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(report)
