"""Resolves a recipe, a GPU and the user's overrides to the command and environment of one engine."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from pydantic import JsonValue

from serving.catalog.documents import load_document
from serving.catalog.flags import Flag, last_value, overlay, parse_flags, render
from serving.catalog.gpus import Gpu
from serving.catalog.layouts import choose_layout
from serving.catalog.paths import CONFIGS
from serving.catalog.pin import Variant, current_pin
from serving.catalog.recipes import Layout, Recipe
from serving.catalog.releases import vllm_release
from serving.catalog.settings import Options, Settings
from serving.errors import UsageError

_PARALLEL_SIZES = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "prefill-context-parallel-size",
)


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The user's settings on top of the recipe. `installed_vllm` is set when only that release is available."""

    checkpoint: str | None = None
    revision: str | None = None
    gpu_count: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    vllm: str | None = None
    installed_vllm: str | None = None


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """One engine, ready to start: `vllm serve CHECKPOINT *flags`, with `env` over the user's environment."""

    name: str
    served_names: tuple[str, ...]
    engine: Variant
    gpu: Gpu
    gpu_count: int
    nodes: int
    checkpoint: str
    revision: str | None
    flags: tuple[str, ...]
    env: Mapping[str, str]
    vllm: str
    warnings: tuple[str, ...] = ()
    commit: str | None = None
    """The hub commit that `revision` resolves to, once the plan is pinned."""
    snapshot: str | None = None
    """That commit's folder, for an engine that cannot be given a revision."""

    @property
    def arguments(self) -> list[str]:
        """Everything after `vllm`."""
        return ["serve", self.snapshot or self.checkpoint, *self.flags]

    def option(self, name: str) -> str | None:
        """Return the last value given for the flag --NAME, or None if it has none."""
        return last_value(parse_flags(self.flags), name)


@cache
def engine_defaults() -> Settings:
    return load_document(CONFIGS / "engine" / "defaults.yaml", Settings)


def presets(gpu: Gpu, vllm: str | None = None) -> dict[str, str]:
    """Return the environment variables of every engine on this GPU. Its image sets the same ones."""
    return engine_defaults().env | vllm_release(vllm or current_pin().vllm).env | gpu.env


def plan_launch(
    recipe: Recipe, gpu: Gpu, overrides: Overrides | None = None, *, available: int | None = None
) -> LaunchPlan:
    """Resolve the settings. From lowest to highest precedence: GPU preset, recipe, layout, environment, flags."""
    overrides = overrides or Overrides()
    chosen = overrides.vllm or recipe.vllm or (overrides.installed_vllm if recipe.engine == "text" else None)
    vllm = current_pin().vllm_for(recipe.engine, chosen and chosen.removeprefix("v"))
    flags = parse_flags(overrides.flags)
    if overrides.checkpoint:
        # The recipe's size and revision describe its own checkpoint.
        recipe = recipe.model_copy(update={"weights_gb": None, "revision": None})
    layout = _layout(recipe, gpu, overrides.gpu_count, flags, available, vllm)
    revision = last_value(flags, "revision") or overrides.revision or recipe.revision
    checkpoint = overrides.checkpoint or recipe.checkpoint
    names = tuple(dict.fromkeys([recipe.name, recipe.checkpoint, checkpoint]))

    options: Options = {"served-model-name": list(names), "revision": revision}
    if recipe.adapters:
        modules: list[JsonValue] = [json.dumps({"name": name, "path": path}) for name, path in recipe.adapters.items()]
        options |= {"enable-lora": True, "lora-modules": modules}
    if recipe.engine == "text":  # vllm-omni ignores the gateway's priority header.
        options["scheduling-policy"] = "priority"
    own_layers = [*recipe.layers(vllm), *layout.layers(vllm)]
    own_env = {name: value for layer in own_layers for name, value in layer.env.items()}
    for layer in (engine_defaults(), vllm_release(vllm), gpu, *own_layers):
        options |= layer.options
    if recipe.engine == "omni":
        options |= _stage_options(recipe, layout, flags)
    else:
        options |= _parallel_options(layout, options, flags)
    options, user_words = overlay(options, flags)
    words = (*render(options), *user_words)
    return LaunchPlan(
        name=recipe.name,
        served_names=[flag.values for flag in parse_flags(words) if flag.name == "served-model-name"][-1],
        engine=recipe.engine,
        gpu=gpu,
        gpu_count=layout.count if gpu.card else 0,
        nodes=layout.nodes,
        checkpoint=checkpoint,
        revision=revision,
        flags=words,
        env=_environment(presets(gpu, vllm), own_env, overrides.environment),
        vllm=vllm,
        warnings=tuple(_unused_settings(recipe, layout)),
    )


def _unused_settings(recipe: Recipe, layout: Layout) -> Iterator[str]:
    for vllm in dict.fromkeys([*recipe.unpinned_releases(), *layout.unpinned_releases()]):
        yield f"Patchbay has no vLLM {vllm}, so the settings of '{recipe.name}' under `on-vllm: {vllm}` are not used."


def _layout(recipe: Recipe, gpu: Gpu, count: int | None, flags: list[Flag], available: int | None, vllm: str) -> Layout:
    layout = choose_layout(recipe, gpu, count=count, available=None if _parallel_sizes({}, flags) else available)
    layers = (*recipe.layers(vllm), *layout.layers(vllm))
    sizes = _parallel_sizes({name: value for layer in layers for name, value in layer.options.items()}, flags)
    if recipe.engine == "omni" or count is not None or not sizes:
        return choose_layout(recipe, gpu, count=layout.count, available=available)
    # The user's parallel sizes say how many GPUs they want.
    if "tensor-parallel-size" in _parallel_sizes({}, flags):
        count = math.prod(sizes.values())
        if count == layout.per_node:
            count = layout.count
    else:
        count = max(layout.count, math.prod(sizes.values()))
    return choose_layout(recipe, gpu, count=count, available=available)


def _parallel_sizes(options: Options, flags: list[Flag]) -> dict[str, int]:
    sizes = {}
    for name in _PARALLEL_SIZES:
        value = last_value(flags, name) or options.get(name)
        if value is not None:
            if not str(value).isdecimal() or int(str(value)) < 1:
                raise UsageError(f"{name} must be a whole number from 1, not '{value}'.")
            sizes[name] = int(str(value))
    return sizes


def _parallel_options(layout: Layout, options: Options, flags: list[Flag]) -> Options:
    """Return the parallel sizes. Pipeline parallelism spans nodes, and tensor parallelism uses the other GPUs."""
    sizes = _parallel_sizes(options, flags)
    if math.prod(sizes.values()) < layout.count:
        sizes.setdefault("pipeline-parallel-size", layout.nodes)
    sizes.setdefault("tensor-parallel-size", max(1, layout.count // math.prod(sizes.values())))
    if math.prod(sizes.values()) != layout.count:
        given = " and ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "tensor-parallel-size 1"
        raise UsageError(f"With {given} the engine uses {math.prod(sizes.values())} GPUs, not {layout.count}.")
    return {name: size for name, size in (sizes | {"nnodes": layout.nodes}).items() if size > 1}


def _stage_options(recipe: Recipe, layout: Layout, flags: list[Flag]) -> Options:
    # In vllm-omni a stage's setting overrides a flag, so it is removed to let the user's flag apply.
    overridden = {flag.name.replace("-", "_") for flag in flags}
    stages: Options = {}
    for number in sorted(recipe.stages | layout.stages):
        settings = recipe.stages.get(number, {}) | layout.stages.get(number, {})
        stages[str(number)] = {name: value for name, value in settings.items() if name not in overridden}
    return {"omni": True, "stage-overrides": stages or None}


def _environment(preset: dict[str, str], recipe: dict[str, str], user: Mapping[str, str]) -> dict[str, str]:
    env = preset | recipe
    # An image exports its presets, so a value equal to one is not the user's choice.
    return env | {name: user[name] for name in env if name in user and user[name] != preset.get(name)}
