"""Options that several commands share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer.core import TyperCommand

from serving.errors import DoesNotFitError, UsageError

if TYPE_CHECKING:
    from serving.catalog.plan import LaunchPlan, Overrides
    from serving.preflight.deployment import Deployment

RecipeArgument = Annotated[str, typer.Argument(help="A recipe's name, or the path of a recipe file.")]
ProbeOption = Annotated[
    list[str] | None, typer.Option("--probe", metavar="NAME", help="Run only this probe, and no sweep. Repeatable.")
]
TargetArgument = Annotated[str, typer.Argument(metavar="RECIPE_OR_CHECKPOINT", help="A recipe, a hub id or a folder.")]
SweepOption = Annotated[bool, typer.Option(help="With a GPU, also check every expert backend against float32.")]
GpuOption = Annotated[
    str | None, typer.Option("--gpu", envvar="PATCHBAY_GPU", help="b200, rtx5090, h200 or cpu. Default: detected.")
]
GpuCountOption = Annotated[
    int | None,
    typer.Option("--gpu-count", min=1, help="GPUs for one engine. Default: the recipe's first layout that fits."),
]
CheckpointOption = Annotated[
    str | None, typer.Option("--checkpoint", help="A hub id or a folder, in place of the recipe's checkpoint.")
]
RevisionOption = Annotated[str | None, typer.Option("--revision", help="A branch, tag or commit on the hub.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GatewayUrlOption = Annotated[str, typer.Option("--url", envvar="PATCHBAY_URL", help="The gateway's address.")]
OmniOption = Annotated[bool, typer.Option("--omni", help="The variant with vllm-omni.")]
VllmOption = Annotated[
    str | None,
    typer.Option("--vllm", envvar="PATCHBAY_VLLM", help="The pinned vLLM release to use. Default: the newest."),
]
PythonOption = Annotated[
    Path | None, typer.Option("--python", help="The interpreter of a vLLM installation. Default: Patchbay's engine.")
]

_VLLM_FLAGS = "vllm_flags"


class TakesVllmFlags(TyperCommand):
    """A command that passes the arguments after `--` to vLLM. `vllm_flags` returns them."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_VLLM_FLAGS] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: typer.Context) -> list[str]:  # type: ignore[override]
        return [*super().collect_usage_pieces(ctx), "[-- VLLM_FLAGS]"]


def build_overrides(
    context: typer.Context, checkpoint: str | None, revision: str | None, gpu_count: int | None, vllm: str | None
) -> "Overrides":
    from serving.catalog.plan import Overrides
    from serving.environments.builder import external_vllm

    return Overrides(
        checkpoint=checkpoint,
        revision=revision,
        gpu_count=gpu_count,
        environment=os.environ,
        flags=vllm_flags(context),
        vllm=vllm,
        installed_vllm=external_vllm(),
    )


def build_deployment(target: str, gpu: str | None, overrides: "Overrides") -> "Deployment":
    """Build the deployment to check, for a GPU that need not be on this host."""
    from serving.engine.hardware import choose_gpu
    from serving.preflight.deployment import Deployment, recipe_for

    recipe = recipe_for(target, overrides)
    try:
        gpu_type, _ = choose_gpu(recipe, gpu, os.environ, must_exist=False)
    except DoesNotFitError:
        gpu_type = None
    if gpu_type is None or (gpu is None and gpu_type.card is None and len(recipe.gpus) > 1):
        raise UsageError("This host has no supported GPU. Name the target with --gpu, such as --gpu h200.")
    return Deployment(
        reference=target, recipe=recipe, gpu=gpu_type, gpu_spelling=gpu or gpu_type.name, overrides=overrides
    )


def print_warnings(plan: "LaunchPlan", more: Iterable[str] = ()) -> None:
    for warning in (*plan.warnings, *more):
        typer.echo(f"patchbay: warning: {warning}", err=True)


def vllm_flags(context: typer.Context) -> list[str]:
    return list(context.meta[_VLLM_FLAGS])
