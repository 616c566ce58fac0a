"""`patchbay verify`."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import JsonOption, ProbeOption, PythonOption, SweepOption, VllmOption
from serving.errors import EngineError

if TYPE_CHECKING:
    from serving.verify.verification import Verification

_STYLES = {"absent": "green", "present": "bold red", "could not run": "yellow"}


def verify(
    python: PythonOption = None,
    as_json: JsonOption = False,
    only: ProbeOption = None,
    omni: Annotated[bool, typer.Option("--omni", help="Install the omni engine if needed, to probe it too.")] = False,
    sweep: SweepOption = True,
    vllm: VllmOption = None,
) -> None:
    """Probe an installation for known vLLM bugs. Exit 0: none found. 1: one is present. 3: a probe could not run."""
    from serving.environments.builder import external_python
    from serving.verify.probe_runner import select_probes
    from serving.verify.verification import COULD_NOT_TELL, choose_pythons, older_pythons, run_verification

    count = len(select_probes(only))
    try:
        pythons = choose_pythons(python, omni=omni, vllm=None if python else vllm)
        older = [] if python or vllm or external_python() else older_pythons()
        paths = " and ".join(map(str, [pythons["vllm"], *older]))
        typer.echo(f"Running {count} probe{'s' if count > 1 else ''} on {paths}.", err=True)
        verification = run_verification(pythons, only, sweep=sweep and not only, older=older)
    except EngineError as error:
        # The usual status of 1 would mean that a bug was found.
        error.exit_code = COULD_NOT_TELL
        raise
    if as_json:
        typer.echo(json.dumps(verification.to_json(), indent=2))
    else:
        for older_verification in verification.older:
            _print(older_verification)
            typer.echo()
        _print(verification)
    raise typer.Exit(verification.exit_code)


def _print(verification: "Verification") -> None:
    from rich.console import Console
    from rich.text import Text

    from serving.verify.probe_list import all_probes
    from serving.verify.sweep import render_cells

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    faults = {probe.name: probe.fault for probe in all_probes()}
    name_width = max(len(result.name) for result in verification.probes)
    labels = ["not run" if result.skipped else result.verdict.replace("-", " ") for result in verification.probes]
    explained = set()
    for result, label in zip(verification.probes, labels, strict=True):
        description = result.detail if result.skipped else faults[result.name]
        console.print(
            Text.assemble((f"{label:<15}", _STYLES.get(label, "dim")), f"{result.name:<{name_width}}  {description}")
        )
        # An engine that cannot start gives every probe the same long cause.
        if label not in ("absent", "not run") and (label == "present" or result.detail not in explained):
            explained.add(result.detail)
            console.print(f"{'':<17}{result.detail}")
    if verification.sweep is not None:
        console.print(f"\n{render_cells(verification.sweep)}")
    if verification.sweep_failure:
        console.print(f"\nThe sweep could not run. {verification.sweep_failure}")
    versions = ", ".join(f"{name} {version}" for name, version in verification.versions.items())
    totals = ", ".join(f"{count} {label}" for label, count in Counter(labels).items())
    console.print(f"\n{versions}, {verification.gpu or 'no GPU'}: {totals}.")


def register(app: typer.Typer) -> None:
    app.command()(verify)
