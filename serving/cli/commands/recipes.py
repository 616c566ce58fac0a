"""`patchbay recipes`."""

import json
from typing import TYPE_CHECKING, Any

import typer

from serving.cli.options import JsonOption

if TYPE_CHECKING:
    from serving.catalog.recipes import Recipe


def describe(recipe: "Recipe") -> dict[str, Any]:
    from serving.catalog.gpus import all_gpus
    from serving.catalog.layouts import why_unsupported

    gpus = {}
    for name, gpu in all_gpus().items():
        reason = why_unsupported(recipe, gpu)
        layouts = [
            {"count": layout.count if gpu.card else 0, "nodes": layout.nodes, "verified": layout.verified}
            for layout in (() if reason else recipe.gpus[name])
        ]
        gpus[name] = {"layouts": layouts, "unsupported": reason}
    return recipe.model_dump(include={"name", "description", "checkpoint", "engine"}) | {"gpus": gpus}


def _placement(gpu: str, layout: dict[str, Any]) -> str:
    gpus = f"{layout['count']} x {gpu}" if layout["count"] else gpu
    return f"{gpus} on {layout['nodes']} nodes" if layout["nodes"] > 1 else gpus


def recipes(as_json: JsonOption = False) -> None:
    """List the recipes, the GPUs that each needs, and what has been verified."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from serving.catalog.recipes import load_recipe, shipped_recipe_names

    loaded = [load_recipe(name) for name in shipped_recipe_names()]
    if as_json:
        typer.echo(json.dumps([describe(recipe) for recipe in loaded], indent=2))
        return
    console = Console(markup=False, highlight=False)
    for recipe in loaded:
        console.print(Text.assemble((recipe.name, "bold"), f"  {recipe.description}"))
        console.print(f"  {recipe.checkpoint}", style="dim")
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        table.add_column(min_width=20, no_wrap=True)
        for gpu, entry in describe(recipe)["gpus"].items():
            for layout in entry["layouts"]:
                table.add_row(_placement(gpu, layout), layout["verified"] or "not verified")
            if entry["unsupported"] and gpu in recipe.gpus:
                table.add_row(f"not on {gpu}", entry["unsupported"], style="dim")
        console.print(table, "")


def register(app: typer.Typer) -> None:
    app.command()(recipes)
