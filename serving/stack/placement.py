"""Assigns this host's GPUs to engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from serving.catalog.gpus import Gpu
from serving.catalog.plan import LaunchPlan, Overrides, plan_launch
from serving.catalog.recipes import Recipe
from serving.engine.hardware import Device, choose_gpu
from serving.errors import DoesNotFitError, UsageError


@dataclass(frozen=True)
class Placement:
    """A recipe's plan, and the devices of each of its replicas."""

    recipe: Recipe
    plan: LaunchPlan
    replicas: list[list[Device]]


def place(recipes: Sequence[Recipe], gpu: str | None, replicas: int, overrides: Overrides) -> list[Placement]:
    """Assign dedicated GPUs to each replica, in its preferred layout if that leaves enough for the later recipes.

    If there are too few GPUs even for the smallest layouts, recipes share them.
    """
    names = [recipe.name for recipe in recipes]
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"'{duplicate}' is named twice. Use --replicas for more engines of one recipe.")
    # --gpu names the host's GPUs. A CPU-only recipe can still run beside the recipes that use them.
    targets = [
        choose_gpu(recipe, None if len(recipes) > 1 and recipe.cpu_only else gpu, overrides.environment)
        for recipe in recipes
    ]
    min_gpus = [_min_gpus(recipe, target, overrides) for recipe, (target, _) in zip(recipes, targets, strict=True)]
    free = max((devices for _, devices in targets), key=len)
    if max(min_gpus) * replicas > len(free):
        needs = ", ".join(f"{name} {count * replicas}" for name, count in zip(names, min_gpus, strict=True) if count)
        raise DoesNotFitError(
            f"Each engine needs GPUs of its own ({needs}), and this host has {len(free)}. "
            "Start fewer recipes or replicas; `patchbay recipes` lists what each needs."
        )
    if sum(min_gpus) * replicas > len(free):
        plans = [
            plan_launch(recipe, target, overrides, available=count or None)
            for recipe, (target, _), count in zip(recipes, targets, min_gpus, strict=True)
        ]
        # Round-robin assignment puts as few models as possible on each GPU.
        round_robin = cycle(free)
        return [
            Placement(recipe, plan, [list(islice(round_robin, plan.gpu_count)) for _ in range(replicas)])
            for recipe, plan in zip(recipes, plans, strict=True)
        ]
    placements = []
    for position, (recipe, (target, _)) in enumerate(zip(recipes, targets, strict=True)):
        share = len(free) // replicas - sum(min_gpus[position + 1 :])
        plan = plan_launch(recipe, target, overrides, available=share if target.card else None)
        size = plan.gpu_count
        placements.append(Placement(recipe, plan, [free[n * size : (n + 1) * size] for n in range(replicas)]))
        free = free[replicas * size :]
    return placements


def _min_gpus(recipe: Recipe, gpu: Gpu, overrides: Overrides) -> int:
    plan = plan_launch(recipe, gpu, overrides)
    if plan.nodes > 1:
        raise DoesNotFitError(
            f"'{recipe.name}' spans {plan.nodes} nodes, and `patchbay up` uses one host. "
            "Run `patchbay serve` on each node with --leader and --node-rank."
        )
    for available in range(1, plan.gpu_count):
        try:
            return plan_launch(recipe, gpu, overrides, available=available).gpu_count
        except DoesNotFitError:
            continue
    return plan.gpu_count
