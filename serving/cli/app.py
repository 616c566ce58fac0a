"""The `patchbay` command."""

import atexit
import gc
import importlib
import os
import pkgutil
import sys
from typing import Annotated

import typer

from serving.cli import commands
from serving.errors import PatchbayError


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from serving.catalog.pin import current_pin

        pin = current_pin()
        omni = f"vllm-omni {pin.vllm_omni} on vLLM {pin.vllm_for('omni')}"
        typer.echo(f"patchbay {version('vllm-patchbay')} (vLLM {pin.vllm}, {omni})")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the versions and exit.")
    ] = False,
) -> None:
    """A vLLM distribution for quantized mixture-of-experts models."""


def build_app() -> typer.Typer:
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def _open_standard_descriptors() -> None:
    """If the caller closed one, the next socket or file would take its number, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    _open_standard_descriptors()
    # Python collects garbage several times as it exits, for a fifth of a short command's time. It skips frozen objects.
    atexit.register(gc.freeze)
    try:
        build_app()(prog_name="patchbay")
    except PatchbayError as error:
        typer.echo(f"patchbay: {error}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        # A full disk or a folder that cannot be written can stop any command at any write.
        where = f": {error.filename}" if error.filename else ""
        typer.echo(f"patchbay: {error.strerror or error}{where}", err=True)
        sys.exit(1)
