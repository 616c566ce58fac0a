"""The subject of a check: a recipe or a bare checkpoint, a GPU and the user's overrides."""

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

_MAX_EDIT_CHARS = 160


def recipe_for(reference: str, overrides: Overrides) -> Recipe:
    """Loads the named recipe. A bare checkpoint gets an empty recipe, so that the GPU's presets apply to it."""
    if is_recipe(reference):
        return load_recipe(reference)
    omni = any(flag.name == "omni" for flag in parse_flags(overrides.flags))
    # A one-GPU text layout scales up through tensor parallelism. Omni stages need an explicit GPU count.
    layout = {"count": overrides.gpu_count or 1} if omni else {}
    gpus = dict.fromkeys(all_gpus(), layout)
    return Recipe.model_validate(
        {"name": "model", "checkpoint": reference, "engine": "omni" if omni else "text", "gpus": gpus}
    )


def is_recipe(reference: str) -> bool:
    """Whether to treat `reference` as a recipe. Anything that is not a folder or hub id counts, even if misspelled."""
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

    def is_enabled(self, name: str) -> bool:
        """Whether the last occurrence of a boolean flag enables it."""
        given = [flag for flag in self._flags if flag.name == name]
        return bool(given) and not given[-1].typed[0].startswith(("--no-", "--no_"))

    @cached_property
    def draft(self) -> tuple[str, str | None] | None:
        """The checkpoint and revision of the draft model, if speculative decoding uses a separate one."""
        return draft_of(self._flags)

    @cached_property
    def adapters(self) -> list[str]:
        """The folders or hub ids of the LoRA adapters, each given as NAME=PATH or as JSON."""
        return list(filter(None, map(adapter_path, last_values(self._flags, "lora-modules"))))

    def with_flag_renamed(self, flag: str, as_flag: str | None) -> "Deployment":
        """Returns a copy with one of the user's flags renamed to `as_flag`, or removed if that is None."""
        [wrong] = parse_flags([flag])
        words: list[str] = []
        for given in parse_flags(self.overrides.flags):
            if given.name != wrong.name:
                words += given.typed
            elif as_flag:
                words += [as_flag, *given.values]
        return replace(self, overrides=replace(self.overrides, flags=words))

    def changes_from(self, other: "Deployment") -> str:
        """Describes the edits and flags that differ from `other`, in one line."""
        now, before = ([shlex.join(flag.typed) for flag in each._flags] for each in (self, other))
        names = {flag.name for flag in self._flags}
        removed = [f"no {flag.typed[0]}" for flag in other._flags if flag.name not in names]
        edits = [textwrap.shorten(str(edit), _MAX_EDIT_CHARS) for edit in self.edits]
        return "; ".join([*edits, *(flag for flag in now if flag not in before), *removed])

    def with_flags(self, *words: str, gpu_count: int | None = None) -> "Deployment":
        """Returns a copy with these flags added. They replace any that the user gave under the same names."""
        replaced = {(flag.name, flag.keys) for flag in parse_flags(words)}
        if gpu_count:
            replaced.add(("tensor-parallel-size", ()))
        kept = [flag for flag in parse_flags(self.overrides.flags) if (flag.name, flag.keys) not in replaced]
        flags = [*(word for flag in kept for word in flag.typed), *words]
        return replace(
            self, overrides=replace(self.overrides, flags=flags, gpu_count=gpu_count or self.overrides.gpu_count)
        )

    def job(self, folders: Mapping[str, Path]) -> DryLoadJob:
        """Builds the dry load job. `folders` maps each checkpoint, tokenizer and adapter to a local folder."""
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
            trust_remote_code=self.is_enabled("trust-remote-code"),
            folders={name: str(folder) for name, folder in folders.items()},
        )

    def command(self, *, stock: bool) -> str:
        """The shell command that starts this deployment.

        `patchbay serve` needs a recipe and runs the patched engine, so other cases get a `vllm serve` command.
        """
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
