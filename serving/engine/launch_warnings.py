"""Warnings for a launch that is valid but probably unintended."""

import json
from collections.abc import Iterator
from pathlib import Path

from serving.catalog.flags import parse_flags
from serving.catalog.plan import LaunchPlan, Overrides
from serving.catalog.recipes import Recipe
from serving.engine.hardware import visible_devices
from serving.errors import PatchbayError

# With another model family's weights, these silently give wrong prompts and misparsed responses.
_FAMILY_OPTIONS = ("chat-template", "tool-call-parser", "reasoning-parser", "tokenizer")


def launch_warnings(recipe: Recipe, plan: LaunchPlan, requested_gpu: str | None, overrides: Overrides) -> Iterator[str]:
    if plan.gpu.card is None and not requested_gpu:
        yield from _idle_gpus(recipe, overrides)
    if plan.checkpoint != recipe.checkpoint:
        yield from _other_family(recipe, plan, overrides)


def _idle_gpus(recipe: Recipe, overrides: Overrides) -> Iterator[str]:
    try:
        names = sorted({device.name for device in visible_devices(overrides.environment)})
    except PatchbayError:  # A CPU-only recipe needs no driver.
        return
    if names:
        yield f"'{recipe.name}' runs on the CPU, as it has no layout for this host's {', '.join(names)}."


def _model_type(checkpoint: str) -> str | None:
    try:
        found = json.loads((Path(checkpoint) / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return found if isinstance(found, str) else None


def _other_family(recipe: Recipe, plan: LaunchPlan, overrides: Overrides) -> Iterator[str]:
    expected, found = recipe.model_type or _model_type(recipe.checkpoint), _model_type(plan.checkpoint)
    if expected and found in (expected, f"{expected}_text"):
        return
    chosen = {flag.name for flag in parse_flags(overrides.flags)}
    kept = [
        # A template can be given as its whole text.
        f"{flag.name} {Path(flag.values[0]).name[:40]!r}"
        for flag in parse_flags(plan.flags)
        if flag.name in _FAMILY_OPTIONS and flag.name not in chosen and flag.values
    ]
    if not kept:
        return
    keeps = f"'{recipe.name}' keeps its {', '.join(kept)}"
    remedy = "Use a recipe for that model, or set these after the `--`."
    if expected and found:
        yield f"{plan.checkpoint} is a {found!r} model, and {keeps}, which are for {expected!r} models. {remedy}"
    else:
        yield f"{keeps} for {plan.checkpoint}. They are right only if it is of the same family as {recipe.checkpoint}."
