"""`patchbay patches`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import JsonOption, OmniOption, PythonOption, VllmOption
from serving.errors import PatchError, UsageError

if TYPE_CHECKING:
    from serving.repinning.patch_states import PatchState

FolderArgument = Annotated[Path, typer.Argument(help="The git repository in which the series is edited.")]


def list_patches(as_json: JsonOption = False) -> None:
    """List the series, in order."""
    from serving.catalog.pin import current_pin
    from serving.patching.series import read_series

    series = {up.patch_folder.name: read_series(up.patch_folder) for up in current_pin().all_upstreams()}
    if as_json:
        rows = [
            {"series": folder, "name": patch.name, "subject": patch.subject, "header": patch.fields}
            for folder, patches in series.items()
            for patch in patches
        ]
        typer.echo(json.dumps(rows, indent=2))
        return
    for folder, patches in series.items():
        typer.echo("\n".join([folder, *(f"  {patch.name:<36} {patch.subject}" for patch in patches)]))


def show(name: Annotated[str, typer.Argument(help="A patch's name.")]) -> None:
    """Print a patch, from each series that has it."""
    from serving.catalog.pin import current_pin
    from serving.catalog.suggestions import suggest
    from serving.patching.series import read_series

    files: dict[str, list[Path]] = {}
    for upstream in current_pin().all_upstreams():
        for patch in read_series(upstream.patch_folder):
            files.setdefault(patch.name, []).append(upstream.patch_folder / f"{patch.name}.patch")
    if not (found := files.get(name.removesuffix(".patch"))):
        raise UsageError(f"There is no patch '{name}'. {suggest(name, files)}")
    typer.echo("\n".join(f"# {file.parent.name}/{file.name}\n{file.read_text()}" for file in found), nl=False)


def apply(python: PythonOption = None) -> None:
    """Apply the series to a vLLM installation, atomically."""
    from serving.environments.builder import engine_python, external_python
    from serving.patching.applier import apply_patches

    changes = apply_patches(python or external_python() or engine_python())
    names = dict.fromkeys(name for change in changes for name in change.patches)
    typer.echo("\n".join(f"Applied {name}" for name in names) or "Every patch is already applied.")


def status(
    python: PythonOption = None,
    vllm: Annotated[str | None, typer.Option(help="Try the series on this vLLM release, which is installed.")] = None,
    vllm_omni: Annotated[str | None, typer.Option(help="With --vllm: and on this vllm-omni release.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether each patch is applied. With --vllm: whether it applies, conflicts or is not needed there."""
    from serving.repinning.patch_states import states_on_installation, states_on_release

    if (vllm_omni and not vllm) or (vllm and python):
        raise UsageError("Give --python, or --vllm with or without --vllm-omni.")
    states = states_on_release(vllm, vllm_omni) if vllm else states_on_installation(python)
    if as_json:
        typer.echo(json.dumps([asdict(state) for state in states], indent=2))
    else:
        _print_states(states)
    if any(state.state in ("not-applied", "conflicts") for state in states):
        raise typer.Exit(1)


def _print_states(states: list["PatchState"]) -> None:
    typer.echo("".join(f"{s.state:<12} {s.patch:<36} {s.detail}".rstrip() + "\n" for s in states), nl=False)


def lint() -> None:
    """Find patches that are unlisted or missing, lack a header field or have no probe. Needs no engine."""
    from serving.catalog.pin import current_pin
    from serving.patching.series import series_problems
    from serving.verify.probe_runner import probe_names

    folders = [upstream.patch_folder for upstream in current_pin().all_upstreams()]
    if problems := [f"{f.name}: {problem}" for f in folders for problem in series_problems(f, probe_names())]:
        raise PatchError("The series has errors.\n" + "\n".join(problems))
    typer.echo("The series is complete.")


def edit(folder: FolderArgument, omni: OmniOption = False, vllm: VllmOption = None) -> None:
    """Make a git repository of upstream's source, with one commit for each patch."""
    from serving.environments.builder import engine_python
    from serving.patching.applier import installed_upstreams
    from serving.patching.patch_repo import create_patch_repo

    upstream, stock = installed_upstreams(engine_python("omni" if omni else "text", vllm=vllm, stock=True))[-1]
    count = create_patch_repo(stock, upstream.patch_folder, folder)
    typer.echo(
        f"{folder} holds {count} commits after the tag 'upstream'. Edit them, then run `patchbay patches export`."
    )


def export(folder: FolderArgument) -> None:
    """Write that repository's commits back as the series."""
    from serving.catalog.pin import Upstream, current_pin
    from serving.patching.patch_repo import export_patch_repo, patch_repo_upstream, patch_repo_version

    upstream = Upstream(patch_repo_upstream(folder), patch_repo_version(folder))
    if upstream not in current_pin().all_upstreams():
        raise UsageError(f"{folder} holds {upstream.name} {upstream.version}, which is not pinned.")
    changed = export_patch_repo(folder, upstream.patch_folder)
    typer.echo("\n".join(f"Changed {name}" for name in changed) or "Nothing changed.")


def rebase(
    vllm: Annotated[str, typer.Option(help="The vLLM release to move to.")],
    vllm_omni: Annotated[str | None, typer.Option(help="Move the omni pin, to this vllm-omni release.")] = None,
    source: Annotated[str | None, typer.Option("--from", help="The series to rebase. Default: the pin's.")] = None,
    resume: Annotated[bool, typer.Option("--continue", help="Resume after a conflict, as a plain rerun does.")] = False,
    abort: Annotated[bool, typer.Option("--abort", help="Discard the move in progress.")] = False,
) -> None:
    """Rebase the series onto another release, and move the pin. Exit 1: paused at a conflict, or a patch was lost."""
    from functools import partial

    from serving.catalog.pin import current_pin
    from serving.repinning.move import PinMove

    vllm = vllm.removeprefix("v")
    move = PinMove(vllm, vllm_omni and vllm_omni.removeprefix("v"), partial(typer.echo, err=True))
    if (resume or abort) and not move.in_progress:
        raise UsageError(f"No move to vLLM {vllm} is in progress.")
    if abort:
        move.abort()
        typer.echo("The move is discarded. The checkout is unchanged.")
        return
    if move.target == current_pin():
        typer.echo(f"vLLM {vllm} is pinned already.")
        return
    if not move.in_progress:
        move.start(source)
    if pause := move.resume():
        _print_states([replace(pause.need, state="conflicts")])
        typer.echo("".join(f"{name}: {pause.patch.fields.get(name)}\n" for name in ("Cause", "Drop-when")), nl=False)
        typer.echo("".join(f"  {file}\n" for file in pause.files), nl=False)
        typer.echo("Resolve these and `git add` them, or `git rebase --skip` the patch. Then run this command again.")
        raise typer.Exit(1)
    _print_states(states := move.finish())
    typer.echo(f"Wrote the series, the lock and the pin of vLLM {vllm}.")
    if any(state.state == "lost" for state in states):
        typer.echo("Write each lost patch again, with `patchbay patches edit`.")
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="The patch series.", no_args_is_help=True)
    group.command("list")(list_patches)
    for command in (show, apply, status, lint, edit, export, rebase):
        group.command()(command)
    app.add_typer(group, name="patches")
