"""What is being checked: a recipe or a bare checkpoint, on a GPU, with the user's overrides."""

import json
import shlex
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from serving.catalog.flags import Flag, adapter_path, draft_of, last_values, parse_flags
from serving.catalog.gpus import Gpu, all_gpus
from serving.catalog.plan import LaunchPlan, Overrides, engine_defaults, plan_launch
from serving.catalog.recipes import Recipe, is_recipe_name_or_file, load_recipe
from serving.messages.dry_load import DryLoadJob
from serving.preflight.checkpoints.reader import is_local
from serving.preflight.edits import Edit

_LONGEST_EDIT = 160


def recipe_for(reference: str, overrides: Overrides) -> Recipe:
    """A bare checkpoint gets a recipe with no options, so that the GPU's presets apply to it."""
    if is_recipe(reference):
        return load_recipe(reference)
    omni = any(flag.name == "omni" for flag in parse_flags(overrides.flags))
    # Tensor parallelism widens by itself from one GPU. Stages do not.
    layout = {"count": overrides.gpu_count or 1} if omni else {}
    gpus = dict.fromkeys(all_gpus(), layout)
    return Recipe.model_validate(
        {"name": "model", "checkpoint": reference, "engine": "omni" if omni else "text", "gpus": gpus}
    )


def is_recipe(reference: str) -> bool:
    """A word that is no folder and no hub id is taken for a misspelt recipe."""
    return is_recipe_name_or_file(reference) or not (
        "/" in reference or is_local(reference) or reference.endswith(".gguf")
    )


@dataclass(frozen=True, kw_only=True)
class Deployment:
    reference: str
    recipe: Recipe
    gpu: Gpu
    gpu_spelling: str
    overrides: Overrides
    edits: tuple[Edit, ...] = ()

    @cached_property
    def plan(self) -> LaunchPlan:
        return plan_launch(self.recipe, self.gpu, self.overrides)

    @cached_property
    def _flags(self) -> list[Flag]:
        return parse_flags(self.plan.flags)

    def switched_on(self, name: str) -> bool:
        given = [flag for flag in self._flags if flag.name == name]
        return bool(given) and not given[-1].typed[0].startswith(("--no-", "--no_"))

    @cached_property
    def draft(self) -> tuple[str, str | None] | None:
        """The checkpoint and revision of a draft that is not part of the model's own."""
        return draft_of(self._flags)

    @cached_property
    def adapters(self) -> list[str]:
        """The folders or hub ids of the LoRA adapters, each given as NAME=PATH or as JSON."""
        return list(filter(None, map(adapter_path, last_values(self._flags, "lora-modules"))))

    def respelt(self, flag: str, as_flag: str | None) -> "Deployment":
        """With one of the user's flags under another name, or without it."""
        [wrong] = parse_flags([flag])
        words: list[str] = []
        for given in parse_flags(self.overrides.flags):
            if given.name != wrong.name:
                words += given.typed
            elif as_flag:
                words += [as_flag, *given.values]
        return replace(self, overrides=replace(self.overrides, flags=words))

    def changes_from(self, other: "Deployment") -> str:
        now, before = ([shlex.join(flag.typed) for flag in each._flags] for each in (self, other))
        names = {flag.name for flag in self._flags}
        gone = [f"no {flag.typed[0]}" for flag in other._flags if flag.name not in names]
        edits = [textwrap.shorten(str(edit), _LONGEST_EDIT) for edit in self.edits]
        return "; ".join([*edits, *(flag for flag in now if flag not in before), *gone])

    def with_flags(self, *words: str, gpu_count: int | None = None) -> "Deployment":
        replaced = {(flag.name, flag.keys) for flag in parse_flags(words)}
        if gpu_count:
            replaced.add(("tensor-parallel-size", ()))
        kept = [flag for flag in parse_flags(self.overrides.flags) if (flag.name, flag.keys) not in replaced]
        flags = [*(word for flag in kept for word in flag.typed), *words]
        return replace(
            self, overrides=replace(self.overrides, flags=flags, gpu_count=gpu_count or self.overrides.gpu_count)
        )

    def job(self, folders: Mapping[str, Path]) -> DryLoadJob:
        """`folders` has a local folder for each checkpoint, tokenizer and adapter that the plan names."""
        words = list(self.plan.flags)
        if self.draft:
            name, folder = self.draft[0], str(folders[self.draft[0]])
            words = [
                folder
                if word == name
                else word.replace(json.dumps(name), json.dumps(folder)).replace(f"={name}", f"={folder}")
                for word in words
            ]
        return DryLoadJob(
            arguments=[str(folders[self.plan.checkpoint]), *words],
            env=dict(self.plan.env),
            trust_remote_code=self.switched_on("trust-remote-code"),
            folders={name: str(folder) for name, folder in folders.items()},
        )

    def command(self, *, stock: bool) -> str:
        """How to start it. `patchbay serve` takes a recipe and runs the patched engine, so other cases get vLLM's."""
        overrides = self.overrides
        if is_recipe(self.reference) and not stock:
            options = {
                "--gpu": self.gpu_spelling,
                "--gpu-count": overrides.gpu_count,
                "--checkpoint": overrides.checkpoint,
                "--revision": overrides.revision,
                "--vllm": overrides.vllm,
            }
            words = [word for name, value in options.items() if value for word in (name, str(value))]
            flags = ["--", *overrides.flags] if overrides.flags else []
            return shlex.join(["patchbay", "serve", self.reference, *words, *flags])
        defaults = engine_defaults()
        typed = {flag.name for flag in parse_flags(overrides.flags)}
        implied = {"served-model-name", "scheduling-policy", *defaults.options} - typed
        variables = [
            f"{name}={shlex.quote(value)}"
            for name, value in self.plan.env.items()
            if name.startswith(("VLLM_", "PATCHBAY_")) and name not in defaults.env
        ]
        flags = [word for flag in self._flags if flag.name not in implied for word in flag.typed]
        return " ".join([*variables, shlex.join(["vllm", "serve", self.plan.checkpoint, *flags])])
