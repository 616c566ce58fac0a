"""The deployments whose shards are checked."""

from dataclasses import dataclass, replace

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe, shipped_recipe_names


@dataclass(frozen=True)
class Case:
    """A recipe's launch plan. `checkpoint` and `flags` override its own. `bug` names a function in injected_bugs."""

    recipe: str
    gpu: str
    count: int | None = None
    vllm: str | None = None
    checkpoint: str | None = None
    flags: str = ""
    bug: str | None = None
    without_patch: str | None = None

    def plan(self):
        overrides = Overrides(
            checkpoint=self.checkpoint, gpu_count=self.count, flags=self.flags.split(), vllm=self.vllm
        )
        return plan_launch(load_recipe(self.recipe), find_gpu(self.gpu), overrides)

    def __str__(self):
        parts = (self.vllm, f"{self.count}x{self.gpu}", self.recipe, self.checkpoint, self.flags)
        return " ".join(filter(None, (*parts, self.bug, self.without_patch)))


def shipped():
    """Every layout of every recipe on its own release, and a text recipe's widest on the older one."""
    cases = []
    for recipe in map(load_recipe, shipped_recipe_names()):
        own, *older = current_pin().vllm_versions(recipe.engine)
        layouts = [
            Case(recipe.name, gpu, layout.count, own)
            for gpu, layouts in recipe.gpus.items()
            for layout in layouts
            if find_gpu(gpu).card and not layout.unsupported
        ]
        widest = sorted(layouts, key=lambda case: case.count)[-1:]
        cases += [*layouts, *(replace(case, vllm=vllm) for case in widest for vllm in older)]
    return cases


def unshipped():
    """Other formats and layouts, chosen so that each cuts, pads or reduces in a way that no shipped one does."""
    experts, replicas = "--enable-expert-parallel", "--enable-expert-parallel --data-parallel-size=2"
    thinker = "--stage-overrides.0.tensor_parallel_size=4 --stage-overrides.0.devices=0,1,2,3"
    on_each_release = [
        Case("gemma-4", "rtx5090", 8),
        Case("nemotron-3", "b200", 8),
        Case("llama-4", "b200", 2, flags=experts),
        Case("llama-4-int4", "rtx5090", 8),
        Case("nemotron-3", "b200", 8, checkpoint="nemotron:compressed_fp8"),
        Case("gemma-4", "b200", 2, checkpoint="gemma:compressed_nvfp4", flags=replicas),
        Case("nemotron-3", "h200", 2, checkpoint="nemotron:modelopt_fp8", flags=replicas),
    ]
    on_the_newest = [
        Case("gemma-4", "h200", 8, checkpoint="gemma:bf16"),
        Case("llama-4", "h200", 4, checkpoint="llama:compressed_nvfp4"),
        Case("nemotron-3", "h200", 4, checkpoint="qwen3_omni:block_fp8"),
    ]
    return [
        *(replace(case, vllm=vllm) for vllm in current_pin().vllm_versions() for case in on_each_release),
        *on_the_newest,
        Case("qwen3-omni", "h200", 2, flags=thinker),
    ]
