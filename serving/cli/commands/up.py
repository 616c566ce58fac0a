"""`patchbay up`."""

import math
from typing import Annotated, Any, Literal

import typer

from serving.cli.curl_example import curl_line
from serving.cli.options import (
    CheckpointOption,
    GpuCountOption,
    GpuOption,
    RevisionOption,
    TakesVllmFlags,
    VllmOption,
    build_overrides,
    print_warnings,
)
from serving.cli.targets import NameOption, WriteRecipeOption, resolve_recipes
from serving.errors import UsageError


def _seconds(help_text: str, minimum: float) -> Any:
    def finite(value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise typer.BadParameter("give a number of seconds.")
        return value

    return typer.Option(metavar="SECONDS", min=minimum, callback=finite, help=help_text)


def _print_ready(model: str, url: str) -> None:
    typer.echo(f"\n{model} is ready. Try:\n\n{curl_line(url, model)}\n")


def up(
    context: typer.Context,
    recipes: Annotated[list[str] | None, typer.Argument(help="Recipes, hub ids or folders. Default: demo.")] = None,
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
    wait: Annotated[float, _seconds("How long a request waits for a model that is restarting or asleep.", 0)] = 600,
    take_turns: Annotated[
        bool, typer.Option("--take-turns", help="Swap models even where they fit side by side, as on the CPU.")
    ] = False,
    turn: Annotated[float, _seconds("How long a busy model keeps a shared GPU while another waits.", 0)] = 10,
    idle: Annotated[float | None, _seconds("Put a model to sleep after this long without a request.", 1)] = None,
    sleep: Annotated[
        bool, typer.Option(help="Keep a swapped-out model in host memory. Otherwise it is stopped.")
    ] = True,
    spare: Annotated[
        bool | None, typer.Option(help="Keep a standby process to speed up restarts. Default: on a GPU.")
    ] = None,
    name: NameOption = None,
    write_recipe: WriteRecipeOption = None,
) -> None:
    """Start engines and the gateway on this host, installing the engine first if needed."""
    from serving.engine.launch_warnings import launch_warnings
    from serving.stack.output import unblock_standard_streams, warn
    from serving.stack.placement import place
    from serving.stack.swap_policy import SwapPolicy
    from serving.stack.up import SupervisorOptions, run_stack

    unblock_standard_streams()
    targets = recipes or ["demo"]
    if len(targets) > 1 and (checkpoint or revision):
        raise UsageError("--checkpoint and --revision go with one recipe. For several, write a recipe file for each.")
    overrides = build_overrides(context, checkpoint, revision, gpu_count, vllm)
    loaded = resolve_recipes(targets, gpu, overrides, name, write_recipe, replicas=replicas)
    placements = place(loaded, gpu, replicas, overrides)
    for placement in placements:
        print_warnings(placement.plan, launch_warnings(placement.recipe, placement.plan, gpu, overrides))
    options = SupervisorOptions(
        wait=wait, take_turns=take_turns, sleep=sleep, spare=spare, swap_policy=SwapPolicy(turn=turn, idle=idle)
    )
    run_stack(placements, host, port, guard, options, say=typer.echo, warn=warn, on_ready=_print_ready)


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(up)
