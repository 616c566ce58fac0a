"""`patchbay serve`."""

import os
import shlex
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from serving.cli.options import (
    CheckpointOption,
    GpuCountOption,
    GpuOption,
    RevisionOption,
    TakesVllmFlags,
    TargetArgument,
    VllmOption,
    build_overrides,
    print_warnings,
)
from serving.cli.targets import NameOption, WriteRecipeOption, resolve_recipes
from serving.errors import EngineError


def serve(
    context: typer.Context,
    recipe: TargetArgument,
    gpu: GpuOption = None,
    gpu_count: GpuCountOption = None,
    checkpoint: CheckpointOption = None,
    revision: RevisionOption = None,
    host: Annotated[str, typer.Option(envvar="PATCHBAY_ENGINE_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    leader: Annotated[str | None, typer.Option(help="Multi-node: the first node's address.")] = None,
    node_rank: Annotated[int, typer.Option(min=0, help="Multi-node: this node's rank.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the environment and the command.")] = False,
    vllm: VllmOption = None,
    name: NameOption = None,
    write_recipe: WriteRecipeOption = None,
) -> None:
    """Run one engine in this process, without a gateway."""
    from serving.catalog.plan import plan_launch
    from serving.engine.checkpoints.pinned_plan import pin_plan
    from serving.engine.hardware import choose_gpu
    from serving.engine.host_checks import check_host
    from serving.engine.launch import Launch
    from serving.engine.launch_warnings import launch_warnings
    from serving.environments.builder import engine_python

    overrides = build_overrides(context, checkpoint, revision, gpu_count, vllm)
    [loaded] = resolve_recipes([recipe], gpu, overrides, name, write_recipe, must_exist=not dry_run)
    target, devices = choose_gpu(loaded, gpu, os.environ, must_exist=not dry_run)
    plan = plan_launch(loaded, target, overrides, available=len(devices) or None)
    print_warnings(plan, launch_warnings(loaded, plan, gpu, overrides))
    devices = devices[: plan.gpu_count // plan.nodes]
    launch = Launch(plan=plan, devices=devices, host=host, port=port, node_rank=node_rank, leader=leader)
    say = partial(typer.echo, err=True)
    if dry_run:
        try:
            launch = replace(launch, plan=pin_plan(plan, say, dry_run=True))
        except EngineError as error:
            say(f"A real start pins a commit, which cannot be shown here. {error}")
        assignments = [f"{variable}={shlex.quote(value)}" for variable, value in launch.settings.items()]
        typer.echo(" \\\n".join([*assignments, shlex.join(["vllm", *launch.arguments])]))
        return
    launch.check()
    check_host(launch, os.environ)
    launch = replace(launch, plan=pin_plan(plan, say))
    python = engine_python(plan.engine, vllm=plan.vllm)
    os.execve(python, launch.command(python), launch.environment(python, os.environ))


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(serve)
