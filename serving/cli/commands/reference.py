"""`patchbay reference`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from serving.cli.options import (
    CheckpointOption,
    GpuOption,
    RevisionOption,
    TakesVllmFlags,
    TargetArgument,
    build_deployment,
    build_overrides,
)


def reference(
    context: typer.Context,
    target: TargetArgument,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The file to write.")],
    gpu: GpuOption = None,
    checkpoint: CheckpointOption = None,
    revision: RevisionOption = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where to compute it.")] = "cpu",
) -> None:
    """Compute float32 log-probabilities for `eval`, and the target GPU's noise floor. Resumes if interrupted."""
    from rich.console import Console
    from rich.progress import Progress

    from serving.evaluation.limits import describe_sensitivity
    from serving.evaluation.reference_builder import make_reference

    deployment = build_deployment(target, gpu, build_overrides(context, checkpoint, revision, None, None))
    bar = Progress(console=Console(stderr=True))
    layers = bar.add_task("Layers", total=None)

    def show(done: int, total: int, resumed_at: int) -> None:
        if resumed_at and bar.tasks[0].total is None:
            typer.echo(f"Resuming after layer {resumed_at}.", err=True)
        if bar.console.is_terminal:
            bar.start()
        elif bar.tasks[0].total is None or done != bar.tasks[0].completed:
            typer.echo(f"{done} of {total - 1} layers are done.", err=True)
        bar.update(layers, completed=done, total=total)

    try:
        result = make_reference(deployment, output, device, lambda progress: show(**progress))
    finally:
        if bar.live.is_started:
            bar.stop()
    typer.echo(
        f"Wrote {output}. On {result.target}, the mean log-probability error from rounding is {result.floor.mean:.3f}."
    )
    typer.echo(describe_sensitivity(result))


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(reference)
