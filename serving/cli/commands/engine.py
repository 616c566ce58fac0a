"""`patchbay engine`."""

from typing import Annotated

import typer

from serving.cli.options import OmniOption, VllmOption

StockOption = Annotated[bool, typer.Option("--stock", help="Without the patches and plugins.")]


def install(omni: OmniOption = False, stock: StockOption = False, vllm: VllmOption = None) -> None:
    """Build an engine environment, unless it is already up to date."""
    from serving.environments.builder import engine_python

    typer.echo(f"The engine is ready: {engine_python('omni' if omni else 'text', vllm=vllm, stock=stock)}")


def python(omni: OmniOption = False, stock: StockOption = False, vllm: VllmOption = None) -> None:
    """Print the path of an engine's interpreter, building the engine if needed."""
    from serving.environments.builder import engine_python

    typer.echo(engine_python("omni" if omni else "text", vllm=vllm, stock=stock))


def prune() -> None:
    """Remove outdated engine environments, except those in use."""
    from serving.environments.builder import prune as prune_engines

    removed = prune_engines()
    typer.echo("\n".join(f"Removed {folder}" for folder in removed) or "Nothing to remove.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="The pinned vLLM environments.", no_args_is_help=True)
    for command in (install, python, prune):
        group.command()(command)
    app.add_typer(group, name="engine")
