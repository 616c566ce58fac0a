"""Checks that a reference file was made for the engine that a launch plan starts."""

import os
from collections.abc import Callable

from serving.catalog.plan import LaunchPlan
from serving.catalog.recipes import Recipe
from serving.catalog.references import Reference, load_reference
from serving.errors import UsageError
from serving.messages.reference import FP8_SWITCH, RoundingTarget

_UNQUANTIZED_CACHES, _FP8_CACHES = ("auto", "bfloat16", "float16"), ("fp8", "fp8_e4m3", "fp8_ds_mla")


def target_of(plan: LaunchPlan) -> RoundingTarget:
    if (cache := _kv_cache_dtype(plan)) not in (*_UNQUANTIZED_CACHES, *_FP8_CACHES):
        raise UsageError(f"A reference cannot simulate a KV cache in {cache}.")
    major, minor = plan.gpu.card.capability if plan.gpu.card else (0, 0)
    return RoundingTarget(capability=10 * major + minor, fp8_cache=None if cache == "auto" else cache in _FP8_CACHES)


def fp8_prefill_of(plan: LaunchPlan) -> bool:
    if (value := plan.env.get(FP8_SWITCH, os.environ.get(FP8_SWITCH, ""))) not in ("", "0", "1"):
        raise UsageError(f"{FP8_SWITCH} must be 0 or 1, not {value!r}.")
    return value == "1"


def reference_for(recipe: Recipe, plan: LaunchPlan, warn: Callable[[str], None]) -> Reference | None:
    """Return the recipe's reference, or None if it was made for other settings, so a correct engine could fail it."""
    if recipe.reference is None:
        return None
    reference = load_reference(recipe.reference)
    caches = (*_UNQUANTIZED_CACHES, *_FP8_CACHES) if reference.fp8_cache else _UNQUANTIZED_CACHES
    # A user's reference may have been made from the same weights in another folder.
    expected_checkpoint = reference.checkpoint if recipe.has_shipped_reference else recipe.checkpoint
    if (plan.checkpoint, plan.revision) != (expected_checkpoint, recipe.revision):
        made_for = "the recipe's own checkpoint"
    elif plan.gpu.name != reference.gpu or _kv_cache_dtype(plan) not in caches:
        made_for = reference.target
    elif fp8_prefill_of(plan) and "1" in reference.noisier_switches:
        made_for = f"an engine without {FP8_SWITCH}=1"
    else:
        if reference.fp8_prefill and not fp8_prefill_of(plan):
            warn(f"{recipe.reference} allows for FP8 prefill, which is off. Make it again, to find smaller faults.")
        return reference
    if not recipe.has_shipped_reference:
        warn(f"{recipe.reference} is not used, since it is for {made_for}.")
    return None


def _kv_cache_dtype(plan: LaunchPlan) -> str:
    return plan.option("kv-cache-dtype") or "auto"
