"""Resolves the arguments of `up` and `serve` to recipes, and generates one for a bare checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.errors import UsageError

if TYPE_CHECKING:
    from serving.catalog.plan import Overrides
    from serving.catalog.recipes import Recipe

NameOption = Annotated[
    str | None, typer.Option("--name", help="The `model` that clients send, instead of the default.")
]
WriteRecipeOption = Annotated[
    Path | None, typer.Option("--write-recipe", help="Save the recipe generated for a checkpoint to this new file.")
]


def resolve_recipes(
    targets: Sequence[str],
    gpu: str | None,
    overrides: "Overrides",
    name: str | None,
    write_to: Path | None,
    *,
    replicas: int = 1,
    must_exist: bool = True,
) -> list["Recipe"]:
    from serving.auto_recipe.generator import generate_recipe, is_checkpoint
    from serving.catalog.recipes import NAME_CHARACTERS, is_model_name, load_recipe

    def say(text: str) -> None:
        typer.echo(text, err=True)

    if len(targets) > 1 and (name or write_to):
        raise UsageError("--name and --write-recipe go with one model.")
    if name is not None and not is_model_name(name):
        raise UsageError(f"{name!r} cannot name a model. Give --name in {NAME_CHARACTERS}")
    # Load recipes first, so that their errors come before the slow inspection of checkpoints.
    recipes = {target: load_recipe(target) for target in targets if not is_checkpoint(target)}
    if write_to and (recipes or write_to.exists() or not write_to.parent.is_dir()):
        raise UsageError("--write-recipe goes with a checkpoint, and names a new file in a folder that exists.")
    for target in (target for target in targets if target not in recipes):
        if overrides.checkpoint:
            raise UsageError(f"--checkpoint goes with a recipe, and {target} is a checkpoint itself.")
        generated = generate_recipe(target, gpu, overrides, say, name=name, replicas=replicas, must_exist=must_exist)
        say(generated.describe())
        if write_to:
            generated.write(write_to)
        say(f"That recipe is now in {write_to}." if write_to else "--write-recipe FILE saves this recipe.")
        recipes[target] = generated.recipe
    changes = {"name": name} if name else {}
    return [recipes[target].model_copy(update=changes) for target in targets]
