"""Generates a recipe for this host from a hub id or a folder, before any weights are downloaded."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from serving.auto_recipe.chat_files import ChatFiles, read_chat_files
from serving.auto_recipe.families import CHAT_OPTIONS, family_of, inherited_settings, name_for, parsers_of
from serving.auto_recipe.parsers import Parsers, choose_parsers
from serving.auto_recipe.sizing import Document, check_cpu_can_run, fit_to_gpus, gpu_counts_that_fit, in_one_line
from serving.catalog.flags import parse_flags
from serving.catalog.gpus import Gpu
from serving.catalog.layouts import NODE_SIZES
from serving.catalog.plan import LaunchPlan, Overrides, plan_launch
from serving.catalog.recipes import Recipe
from serving.engine.checkpoints.downloads import Download, LoadOptions, check_disk, weight_bytes
from serving.engine.checkpoints.hub import Hub, is_hub_id
from serving.engine.checkpoints.revisions import current_commit, save_pin
from serving.engine.hardware import choose_gpu
from serving.errors import EngineError, UsageError
from serving.preflight.check import Check
from serving.preflight.checkpoints.reader import Checkpoint, is_local, open_checkpoint
from serving.preflight.deployment import Deployment, is_recipe, recipe_for
from serving.preflight.report import FindingError, Report

# Shorter than in `patchbay check`, because a larger layout may be tried next.
_REMEDY_SECONDS = 20


def is_checkpoint(target: str) -> bool:
    """Whether `target` is a checkpoint and not a recipe. A recipe file can have any name."""
    is_other_file = Path(target).is_file() and not target.endswith((".gguf", ".safetensors"))
    return not is_recipe(target) and not is_other_file


@dataclass(frozen=True)
class GeneratedRecipe:
    document: Document
    family: str | None
    notes: tuple[str, ...] = ()

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.document)

    def describe(self) -> str:
        options, [(gpu, layout)] = self.document["options"], self.document["gpus"].items()
        place = "the CPU, which is slow" if gpu == "cpu" else f"{layout['count']} x {gpu}"
        length = options.get("max-model-len")
        context = f"a context of {length:,} tokens" if isinstance(length, int) else "the longest context that fits"
        taken = ", ".join(f"{name} {options[name]}" for name in CHAT_OPTIONS[1:] if name in options)
        settings = f"those of {self.family}" if self.family else "vLLM's defaults"
        return (
            f"{self.document['checkpoint']} is served as '{self.document['name']}' on {place}, with {context}. "
            f"Its settings are {settings}{f', with {taken}' if taken else ''}."
        ) + "".join(f" {note}" for note in self.notes)

    def write(self, file: Path) -> None:
        with file.open("x", encoding="utf-8") as opened:
            yaml.safe_dump(self.document, opened, sort_keys=False, allow_unicode=True)


def generate_recipe(
    target: str,
    gpu_name: str | None,
    overrides: Overrides,
    say: Callable[[str], None],
    *,
    name: str | None = None,
    replicas: int = 1,
    must_exist: bool = True,
) -> GeneratedRecipe:
    target = os.path.normpath(Path(target).expanduser().absolute()) if is_local(target) else target
    bare = recipe_for(target, overrides)
    gpu, devices = choose_gpu(bare, gpu_name, overrides.environment, must_exist=must_exist)
    plan = plan_launch(bare, gpu, overrides)
    with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
        checkpoint = _read_checkpoint(
            target, plan.revision, Path(scratch), {flag.name for flag in parse_flags(plan.flags)}
        )
        config = json.loads(file.read_bytes()) if (file := checkpoint.folder / "config.json").exists() else {}
        chat_files = read_chat_files(checkpoint, plan.option("chat-template"))
    # The layout is sized for one commit, which is pinned only after it passes the check.
    hub, commit = Hub.of(plan), None
    with suppress(EngineError):
        commit = current_commit(target, plan.revision, hub) if is_hub_id(target) else None
    overrides = replace(overrides, revision=commit or overrides.revision)
    stored = sum(end - start for start, end in (tensor.data_offsets for tensor in checkpoint.tensors.values()))
    weights_gb = round((stored or weight_bytes(target, plan.revision) or 0) / 1e9, 2) or None
    if checkpoint.lacks_mtp_layer:
        del config["num_nextn_predict_layers"]
    family = family_of(target, config, weights_gb)
    parsers = _choose_parsers(config, chat_files, family, plan)
    own = {"name": name or name_for(target), "checkpoint": target, "revision": plan.revision, "weights-gb": weights_gb}
    own = {key: value for key, value in own.items() if value}

    def document(count: int) -> Document:
        settings = inherited_settings(family, config, gpu, count)
        others = {option: value for option, value in settings["options"].items() if option not in CHAT_OPTIONS}
        return own | settings | {"options": parsers.options | others}

    if gpu.card is None:
        quantized = bool(checkpoint.quantization)
        check_cpu_can_run(target, checkpoint.tensors.values(), quantized=quantized, requested=bool(gpu_name))
        chosen = document(1)
        chosen["options"]["max-model-len"] = "auto"
    else:
        counts = _candidate_gpu_counts(
            family, gpu, len(devices) // replicas or NODE_SIZES[-1], plan.gpu_count, overrides
        )
        documents = map(document, gpu_counts_that_fit(target, weights_gb or 0, gpu, counts))
        chosen = fit_to_gpus(documents, lambda each: _run_check(each, gpu, overrides, say), say)
    if must_exist and not is_local(target):
        _check_disk(target, commit or plan.revision, LoadOptions(plan.option("load-format") or "auto"), hub)
    if commit:
        save_pin(target, plan.revision, commit, hub)
    return GeneratedRecipe(chosen, family.name if family else None, parsers.notes)


def _choose_parsers(config: dict[str, Any], files: ChatFiles, family: Recipe | None, plan: LaunchPlan) -> Parsers:
    inherited = parsers_of(family)
    if plan.option("tool-call-parser"):
        return inherited
    if plan.option("tokenizer") and not plan.option("chat-template"):
        note = "It has no tool parser, because the chat template of --tokenizer was not read."
        return inherited if family else Parsers(notes=(note,))
    return choose_parsers(config, files, inherited)


def _read_checkpoint(target: str, revision: str | None, scratch: Path, flags: set[str]) -> Checkpoint:
    try:
        if Path(target).is_file() and not target.endswith(".gguf"):
            raise UsageError(f"{target} is one file. Name the folder that holds it beside its config.json.")
        try:
            checkpoint = open_checkpoint(target, revision, scratch, with_weights="load-format" not in flags)
        except FindingError as error:
            # vLLM can load PyTorch weight files, but the check cannot read their headers.
            if "PyTorch" not in error.finding.message:
                raise
            checkpoint = open_checkpoint(target, revision, scratch, with_weights=False)
    except FindingError as error:
        raise EngineError(in_one_line(error.finding)) from None
    if checkpoint.findings:
        raise EngineError(in_one_line(checkpoint.findings[0]))
    return checkpoint


def _check_disk(target: str, revision: str | None, options: LoadOptions, hub: Hub) -> None:
    try:
        download = Download(target, revision, options, hub)
    except EngineError:
        return  # Its headers were read from a copy that is already downloaded.
    check_disk([download])


def _candidate_gpu_counts(
    family: Recipe | None, gpu: Gpu, available: int, planned: int, overrides: Overrides
) -> list[int]:
    if overrides.gpu_count or planned > 1:
        return [planned]
    if family and family.engine == "omni":
        # vllm-omni's stages are assigned to GPUs in the recipe, so only the listed counts work.
        listed = sorted(layout.count for layout in family.gpus[gpu.name])
        return [count for count in listed if count <= available] or listed[:1]
    return [count for count in NODE_SIZES if count <= available]


def _run_check(document: Document, gpu: Gpu, overrides: Overrides, say: Callable[[str], None]) -> Report:
    target, count = document["checkpoint"], document["gpus"][gpu.name]["count"]
    say(f"Checking {target} on {count} x {gpu.name}, without its weights.")
    recipe = Recipe.model_validate(document)
    overrides = replace(overrides, gpu_count=count)
    deployment = Deployment(reference=target, recipe=recipe, gpu=gpu, gpu_spelling=gpu.name, overrides=overrides)
    return Check(deployment, remedy_seconds=_REMEDY_SECONDS).run()
