"""`patchbay gateway`."""

from pathlib import Path
from typing import Annotated

import typer


def gateway(
    config: Annotated[Path, typer.Option(help="The YAML file of models, replicas and keys. Edits apply at once.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
) -> None:
    """Run the gateway alone, in front of engines that you start separately."""
    from serving.gateway.server import run

    run(config, host, port)


def register(app: typer.Typer) -> None:
    app.command()(gateway)
