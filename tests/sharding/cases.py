"""The deployments whose shards are checked."""

from dataclasses import dataclass

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe, shipped_recipe_names


@dataclass(frozen=True)
class Case:
    """A recipe's launch plan. `checkpoint` and `flags` replace its own, and `fault` is in `in_engine/planted.py`."""

    recipe: str
    gpu: str
    count: int | None = None
    vllm: str | None = None
    checkpoint: str | None = None
    flags: str = ""
    fault: str | None = None
    without_patch: str | None = None

    def plan(self):
        overrides = Overrides(
            checkpoint=self.checkpoint, gpu_count=self.count, flags=self.flags.split(), vllm=self.vllm
        )
        return plan_launch(load_recipe(self.recipe), find_gpu(self.gpu), overrides)

    def __str__(self):
        parts = (self.vllm, f"{self.count}x{self.gpu}", self.recipe, self.checkpoint, self.flags)
        return " ".join(filter(None, (*parts, self.fault, self.without_patch)))


def shipped():
    """Every layout of every recipe, on each release that can run it."""
    return [
        Case(recipe.name, gpu, layout.count, vllm)
        for recipe in map(load_recipe, shipped_recipe_names())
        for vllm in current_pin().vllm_versions(recipe.engine)
        for gpu, layouts in recipe.gpus.items()
        for layout in layouts
        if find_gpu(gpu).card and not layout.unsupported
    ]
