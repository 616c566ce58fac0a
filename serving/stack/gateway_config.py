"""Builds the gateway's configuration for the engines that `patchbay up` starts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from serving.catalog.reference_match import reference_for
from serving.engine.launch import Launch
from serving.stack.placement import Placement


def gateway_config(
    placements: Sequence[Placement],
    launches: Mapping[str, Sequence[Launch]],
    guard: str,
    wait: float,
    warn: Callable[[str], None],
) -> dict[str, Any]:
    # A checkpoint id cannot be an alias of two recipes.
    uses = Counter(name for placement in placements for name in placement.plan.served_names)
    models: dict[str, dict[str, Any]] = {}
    for placement in placements:
        recipe = placement.recipe
        answers = recipe.known_answers.model_dump(mode="json", by_alias=True)
        if placement.plan.checkpoint != recipe.checkpoint:
            # Known answers are confirmed only for the recipe's own checkpoint.
            answers["confirmed"] = False
        if guard == "enforce" and answers["prompts"] and placement.plan.option("load-format") == "dummy":
            warn(f"Random weights fail the known answers, so '{recipe.name}' will be served only with --guard warn.")
        models[recipe.name] = {
            "replicas": [f"http://{launch.host}:{launch.port}" for launch in launches[recipe.name]],
            "aliases": [name for name in placement.plan.served_names if name != recipe.name and uses[name] == 1],
            "known-answers": answers,
            "guard": guard,
            "wait": wait,
        }
        if key := launches[recipe.name][0].api_key:
            models[recipe.name]["engine-key"] = key
        if recipe.adapters:
            models[recipe.name]["adapters"] = list(recipe.adapters)
        if reference_for(recipe, placement.plan, warn):
            confirmed = not recipe.has_shipped_reference
            models[recipe.name] |= {"reference": str(recipe.reference), "reference-confirmed": confirmed}
    if not uses["default"]:
        models[placements[0].recipe.name]["aliases"].append("default")
    return {"models": models}
