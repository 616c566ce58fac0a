"""`patchbay schema`."""

import json
from typing import Annotated, Literal

import typer


def schema(kind: Annotated[Literal["recipe", "gateway", "keys"], typer.Argument(help="The kind of file.")]) -> None:
    """Print the JSON Schema of a recipe, a gateway configuration or a keys file, for your editor."""
    from serving.catalog.documents import Document
    from serving.catalog.recipes import Recipe
    from serving.catalog.schemas import editor_schema
    from serving.gateway.config.schema import GatewayConfig, KeysFile

    models: dict[str, type[Document]] = {"recipe": Recipe, "gateway": GatewayConfig, "keys": KeysFile}
    typer.echo(json.dumps(editor_schema(models[kind]), indent=1))


def register(app: typer.Typer) -> None:
    app.command()(schema)
