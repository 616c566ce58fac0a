"""`patchbay up`."""

from typing import Annotated, Literal

import typer

from serving.cli.options import (
    CheckpointOption,
    GpuCountOption,
    GpuOption,
    RevisionOption,
    TakesVllmFlags,
    VllmOption,
    overrides_of,
    warn_of,
)
from serving.errors import UsageError


def up(
    context: typer.Context,
    recipes: Annotated[list[str] | None, typer.Argument(help="Recipe names or files. Default: demo.")] = None,
    gpu: GpuOption = None,
    replicas: Annotated[int, typer.Option(min=1, help="Engines for each recipe.")] = 1,
    host: Annotated[str, typer.Option(help="The gateway's address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's port.")] = 8000,
    gpu_count: GpuCountOption = None,
    checkpoint: CheckpointOption = None,
    revision: RevisionOption = None,
    guard: Annotated[
        Literal["enforce", "warn", "off"], typer.Option(help="What to do with an engine that fails its known answers.")
    ] = "enforce",
    vllm: VllmOption = None,
) -> None:
    """Start engines and the gateway on this host, installing the engine first if needed."""
    from serving.catalog.recipes import load_recipe
    from serving.engine.surprises import surprises
    from serving.stack.placement import place
    from serving.stack.up import run_stack

    loaded = [load_recipe(reference) for reference in recipes or ["demo"]]
    if len(loaded) > 1 and (checkpoint or revision):
        raise UsageError("--checkpoint and --revision go with one recipe. For several, write a recipe file for each.")
    overrides = overrides_of(context, checkpoint, revision, gpu_count, vllm)
    placements = place(loaded, gpu, replicas, overrides)
    for placement in placements:
        warn_of(placement.plan, surprises(placement.recipe, placement.plan, gpu, overrides))
    run_stack(placements, host, port, guard)


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(up)
