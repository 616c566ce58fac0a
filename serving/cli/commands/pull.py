"""`patchbay pull`."""

from functools import partial
from typing import Annotated

import typer

from serving.cli.options import CheckpointOption, GpuCountOption, RevisionOption, TakesVllmFlags, build_overrides
from serving.errors import UsageError


def pull(
    context: typer.Context,
    targets: Annotated[list[str], typer.Argument(metavar="RECIPE_OR_CHECKPOINT...", help="Recipes or hub ids.")],
    revision: RevisionOption = None,
    update: Annotated[bool, typer.Option("--update", help="Move each pin to the hub's newest commit.")] = False,
    download: Annotated[bool, typer.Option(help="Otherwise the commits are only pinned and shown.")] = True,
    checkpoint: CheckpointOption = None,
    gpu: Annotated[str | None, typer.Option(help="Fetch for this GPU's layout. Default: for every GPU.")] = None,
    gpu_count: GpuCountOption = None,
) -> None:
    """Download checkpoints, with their draft models and adapters. Run it again to resume."""
    from serving.auto_recipe.pull import Pull, plans_to_pull

    if (revision or checkpoint) and len(targets) > 1:
        raise UsageError("--revision goes with one checkpoint, and so does --checkpoint.")
    overrides, say = build_overrides(context, checkpoint, revision, gpu_count, None), partial(typer.echo, err=True)
    pulling = Pull([plan for target in targets for plan in plans_to_pull(target, gpu, overrides)], update=update)
    folders = pulling.download(say) if download else {}
    for line in pulling.save_pins():
        say(line)
    for folder, name in folders.items():
        typer.echo(f"{name} is in {folder}")


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(pull)
