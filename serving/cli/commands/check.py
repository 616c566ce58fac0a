"""`patchbay check`."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.options import (
    CheckpointOption,
    GpuCountOption,
    GpuOption,
    JsonOption,
    RevisionOption,
    TakesVllmFlags,
    TargetArgument,
    VllmOption,
    build_deployment,
    vllm_flags,
)
from serving.errors import UsageError
from serving.messages.dry_load import LIBRARIES, REMEDY_SECONDS


def _libraries(given: list[str]) -> list[str]:
    from serving.catalog.suggestions import suggest

    names = [name.strip().lower().replace("_", "-") for listed in given for name in listed.split(",")]
    if unknown := [name for name in names if name not in LIBRARIES]:
        raise UsageError(f"--without does not know '{unknown[0]}'. {suggest(unknown[0], LIBRARIES)}")
    return names


def check(
    context: typer.Context,
    target: TargetArgument,
    gpu: GpuOption = None,
    gpu_count: GpuCountOption = None,
    checkpoint: CheckpointOption = None,
    revision: RevisionOption = None,
    stock: Annotated[bool, typer.Option("--stock", help="Check unpatched vLLM, and name the fixing patch.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(metavar="LIBRARY", help="A library that the target lacks, such as flashinfer.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's code.")] = False,
    log: Annotated[Path | None, typer.Option(dir_okay=False, help="Write vLLM's own output to this file.")] = None,
    as_json: JsonOption = False,
    vllm: VllmOption = None,
    remedy_seconds: Annotated[
        int, typer.Option(min=0, help="Time limit for trying remedies. 0 tries none.")
    ] = REMEDY_SECONDS,
) -> None:
    """Say whether a deployment will load, with no GPU and no weights. Exit 0: no fault, 1: fault, 3: cannot tell."""
    from serving.catalog.plan import Overrides
    from serving.environments.builder import external_vllm
    from serving.preflight.check import Check
    from serving.preflight.report import EXIT_CODES
    from serving.preflight.terminal import printable, render

    flags = vllm_flags(context) + ["--trust-remote-code"] * trust_remote_code
    overrides = Overrides(
        checkpoint=checkpoint,
        revision=revision,
        gpu_count=gpu_count,
        environment=os.environ,
        flags=flags,
        vllm=vllm,
        installed_vllm=external_vllm(),
    )
    deployment = build_deployment(target, gpu, overrides)

    def progress(step: str) -> None:
        # With --json, output that merges stdout and stderr must still parse.
        if sys.stderr.isatty() or not as_json:
            typer.secho(printable(step), err=True, dim=True)

    checker = Check(
        deployment, stock=stock, without=_libraries(without or []), progress=progress, remedy_seconds=remedy_seconds
    )
    report = checker.run()
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else render(report, width))
    if log:
        try:
            log.write_text(checker.log)
        except OSError as error:
            raise UsageError(f"Cannot write {log}: {error.strerror}.") from None
    raise typer.Exit(EXIT_CODES[report.verdict])


def register(app: typer.Typer) -> None:
    app.command(cls=TakesVllmFlags)(check)
