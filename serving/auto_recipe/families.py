"""The settings that a checkpoint inherits from the shipped recipe of its model family."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serving.auto_recipe.parsers import Parsers
from serving.catalog.gpus import Gpu
from serving.catalog.recipes import TEMPLATES, Layout, Recipe, load_recipe, shipped_recipe_names

CHAT_OPTIONS = ("enable-auto-tool-choice", "tool-call-parser", "reasoning-parser", "chat-template")
# Three prompts, so that a single odd or lucky answer does not decide the majority.
_KNOWN_ANSWERS = {
    "max-tokens": 256,  # A reasoning model thinks before it answers.
    "prompts": [
        {"ask": "What is the capital of France? Answer in one word.", "expect": "Paris"},
        {"ask": "What is the capital of Japan? Answer in one word.", "expect": "Tokyo"},
        {"ask": "What is the capital of Italy? Answer in one word.", "expect": "Rome"},
    ],
}


def name_for(checkpoint: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", Path(checkpoint).name).lstrip(".+-") or "model"


def family_of(checkpoint: str, config: Mapping[str, Any], weights_gb: float | None) -> Recipe | None:
    """Return this checkpoint's own recipe, or else the family's closest in size, which likely has the same format."""
    recipes = map(load_recipe, shipped_recipe_names())
    candidates = [each for each in recipes if each.model_type and config.get("model_type") in _model_types(each)]

    def distance(recipe: Recipe) -> tuple[bool, float]:
        return recipe.checkpoint != checkpoint, abs(math.log((recipe.weights_gb or 1) / (weights_gb or 1)))

    return min(candidates, key=distance, default=None)


def _model_types(recipe: Recipe) -> tuple[str | None, ...]:
    return (recipe.model_type,) if recipe.engine == "omni" else (recipe.model_type, f"{recipe.model_type}_text")


def parsers_of(family: Recipe | None) -> Parsers:
    options = _as_dict(family)["options"] if family else {}
    template = Path(options["chat-template"]).name if "chat-template" in options else None
    return Parsers(options.get("tool-call-parser"), options.get("reasoning-parser"), template)


def inherited_settings(family: Recipe | None, config: Mapping[str, Any], gpu: Gpu, count: int) -> dict[str, Any]:
    """Return a recipe document without a name or a checkpoint, and with one layout of `count` GPUs."""
    if family is None:
        return {"options": {}, "gpus": {gpu.name: {"count": count}}, "known-answers": _KNOWN_ANSWERS}
    document, layout = _as_dict(family), _as_dict(_nearest_layout(family, gpu, count))
    options = document.get("options", {}) | layout.pop("options", {})
    if not gpu.card:
        options = {name: value for name, value in options.items() if name in CHAT_OPTIONS}
    if not config.get("num_nextn_predict_layers"):
        options.pop("speculative-config", None)
    if Path(template := options.get("chat-template", "")).parent == TEMPLATES:
        options["chat-template"] = Path(template).name
    not_inherited = {"name", "checkpoint", "description", "revision", "weights-gb", "reference"}
    layout = {key: value for key, value in layout.items() if key not in ("verified", "unsupported", "nodes")}
    return {key: value for key, value in document.items() if key not in not_inherited} | {
        "options": options,
        "gpus": {gpu.name: layout | {"count": count}},
        "known-answers": document.get("known-answers", {}) | {"confirmed": False},
    }


def _nearest_layout(family: Recipe, gpu: Gpu, count: int) -> Layout:
    return min(family.gpus.get(gpu.name, ()), key=lambda layout: abs(layout.count - count), default=Layout())


def _as_dict(settings: Recipe | Layout) -> dict[str, Any]:
    return settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
