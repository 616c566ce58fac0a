"""Rewrites a launch plan so that its engine reads every hub repository at one commit."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from serving.catalog.flags import (
    SPECULATIVE_CONFIG,
    Flag,
    adapter_path,
    draft_of,
    last_value,
    last_values,
    parse_flags,
    render,
    speculative_config,
    with_adapter_path,
)
from serving.catalog.plan import LaunchPlan
from serving.catalog.settings import Options
from serving.engine.checkpoints.downloads import NO_WEIGHTS, LoadOptions, download_snapshot
from serving.engine.checkpoints.hub import HUB_ERRORS, Hub, is_hub_id, is_on
from serving.engine.checkpoints.revisions import PINS_FOLDER, is_commit, pin_commit
from serving.errors import UsageError

Resolve = Callable[[str, str | None, Hub], str]
"""Resolves a repository and a revision to a commit."""


@dataclass(frozen=True)
class Source:
    """A hub repository that an engine reads, and its pinned commit."""

    repository: str
    revision: str | None
    commit: str
    load_options: LoadOptions
    as_folder: bool = False
    """vLLM accepts no revision for it, so it is given the snapshot's folder, which must be downloaded first."""

    def describe(self) -> str:
        pinned = "" if self.revision == self.commit else f", to which {self.revision or 'main'} is pinned"
        return f"{self.repository} is at commit {self.commit}{pinned}."


class PinnedPlan:
    """Pins a launch plan. `plan` is the result, and `sources` lists the repositories that it reads."""

    def __init__(self, plan: LaunchPlan, resolve: Resolve = pin_commit) -> None:
        self.plan, self.hub = plan, Hub.of(plan)
        self.sources: list[Source] = []
        if is_on({**os.environ, **plan.env}.get("VLLM_USE_MODELSCOPE")):
            return
        self._resolve, self._flags = resolve, _with_config_file(parse_flags(plan.flags))
        self._revision = last_value(self._flags, "revision")
        self._load_options = LoadOptions(last_value(self._flags, "load-format") or "auto")
        self._options: Options = {}
        if is_hub_id(plan.checkpoint):
            self._pin_checkpoint()
        self._pin_tokenizer_and_config()
        self._pin_draft()
        self._pin_adapters()
        kept = [word for flag in parse_flags(plan.flags) if flag.name not in self._options for word in flag.typed]
        self.plan = replace(self.plan, flags=(*kept, *render(self._options)))

    def _commit(
        self, repository: str, revision: str | None, load_options: LoadOptions, *, as_folder: bool = False
    ) -> str:
        commit = self._resolve(repository, revision, self.hub)
        self.sources.append(Source(repository, revision, commit, load_options, as_folder))
        return commit

    def _folder(self, repository: str, revision: str | None, load_options: LoadOptions) -> str:
        return str(self.hub.snapshot(repository, self._commit(repository, revision, load_options, as_folder=True)))

    @property
    def _branch(self) -> str | None:
        """The checkpoint's branch or tag. vLLM applies it to other repositories too, where a commit cannot exist."""
        return None if is_commit(self._revision) else self._revision

    def _config(self, repository: str, commit: str) -> dict[str, Any]:
        with suppress(*HUB_ERRORS, TypeError):
            return dict(json.loads(self.hub.file(repository, commit, "config.json").read_bytes()))
        return {}

    def _pin_checkpoint(self) -> None:
        checkpoint, options, omni = self.plan.checkpoint, self._options, self.plan.engine == "omni"
        commit = self._resolve(checkpoint, self._revision, self.hub)
        config = self._config(checkpoint, commit)
        # A checkpoint in the speculators format is a draft, and --revision applies to the model that it names.
        verifier = _nested_string(config, "speculators_config", "verifier", "name_or_path")
        # vllm-omni downloads and reads `main`, whatever --revision says.
        as_folder = omni or bool(verifier)
        load_options = replace(self._load_options, drafts=speculative_config(self._flags) is not None, everything=omni)
        self.sources.append(Source(checkpoint, self._revision, commit, load_options, as_folder))
        folder = str(self.hub.snapshot(checkpoint, commit)) if as_folder else None
        self.plan = replace(self.plan, commit=commit, snapshot=folder)
        options["revision"] = self._commit(verifier, self._branch, self._load_options) if verifier else commit
        if not last_values(self._flags, "ignore-patterns"):
            # Given a revision, vLLM misses the index and would download these copies too.
            options["ignore-patterns"] = [
                "original/*",
                *(["consolidated*"] if load_options.load_format == "hf" else []),
            ]
        if code := self._code_commit(checkpoint, config, last_value(self._flags, "code-revision")):
            options["code-revision"] = code

    def _code_commit(self, repository: str, config: dict[str, Any], revision: str | None) -> str | None:
        """Return the commit for remote code with its own revision or repository. Otherwise it uses the weights'."""
        classes = config.get("auto_map")
        owners = {
            name.partition("--")[0] if "--" in name else repository
            for name in (classes.values() if isinstance(classes, dict) else ())
            if isinstance(name, str)
        }
        trusted = any(flag.name == "trust-remote-code" for flag in self._flags)
        if not trusted or len(owners) != 1 or (owners == {repository} and not revision):
            return None
        return self._commit(owners.pop(), revision, NO_WEIGHTS)

    def _pin_tokenizer_and_config(self) -> None:
        checkpoint = self.plan.checkpoint
        tokenizer = last_value(self._flags, "tokenizer") or checkpoint
        revision = last_value(self._flags, "tokenizer-revision")
        if is_hub_id(tokenizer) and (revision or tokenizer != checkpoint):
            self._options["tokenizer-revision"] = self._commit(tokenizer, revision or self._branch, NO_WEIGHTS)
        if (config := last_value(self._flags, "hf-config-path")) and config != checkpoint and is_hub_id(config):
            self._options["hf-config-path"] = self._folder(config, self._branch, NO_WEIGHTS)

    def _pin_draft(self) -> None:
        if (settings := speculative_config(self._flags)) is None:
            return
        # A draft with no model of its own, as in MTP, is read from the checkpoint's repository, but at `main`.
        draft, revision = draft_of(self._flags) or (self.plan.checkpoint, settings.get("revision"))
        if not is_hub_id(draft) or (draft == self.plan.checkpoint and self.plan.snapshot):
            return
        if draft == self.plan.checkpoint and not revision:
            settings["revision"] = self.plan.commit
        else:
            settings["revision"] = commit = self._commit(draft, revision and str(revision), self._load_options)
            if code := self._code_commit(draft, self._config(draft, commit), settings.get("code_revision")):
                settings["code_revision"] = code
        self._options[SPECULATIVE_CONFIG] = settings

    def _pin_adapters(self) -> None:
        modules = last_values(self._flags, "lora-modules")
        pinned = [
            with_adapter_path(module, self._folder(path, None, LoadOptions("hf")))
            if path and is_hub_id(path)
            else module
            for module, path in zip(modules, map(adapter_path, modules), strict=True)
        ]
        if pinned != list(modules):
            self._options["lora-modules"] = [*pinned]

    def download_folders(self, say: Callable[[str], None]) -> None:
        for source in (source for source in self.sources if source.as_folder):
            download_snapshot(source.repository, source.commit, source.load_options, self.hub, say)


def pin_plan(plan: LaunchPlan, say: Callable[[str], None], *, dry_run: bool = False) -> LaunchPlan:
    """Pin the plan, report its commits, and download the snapshots that are passed as folders."""
    pinned_plan = PinnedPlan(plan)
    for line in dict.fromkeys(source.describe() for source in pinned_plan.sources):
        say(line)
    branches = [source for source in pinned_plan.sources if source.revision != source.commit]
    if branches:
        say("`patchbay pull --update`, with the same recipe or checkpoint, moves to the newest commit.")
    if dry_run:
        return pinned_plan.plan
    # A folder is safe: the other nodes get the first node's path, so they fail to load if their commit differs.
    unpinned = next((source for source in branches if not source.as_folder), None)
    if plan.nodes > 1 and unpinned and not os.environ.get(PINS_FOLDER):
        raise UsageError(
            f"The nodes of '{plan.name}' could each load another commit of {unpinned.repository}. Give them all "
            f"one commit as its revision, such as this node's {unpinned.commit}, or one shared folder in {PINS_FOLDER}."
        )
    pinned_plan.download_folders(say)
    return pinned_plan.plan


def _nested_string(settings: Any, *keys: str) -> str | None:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, str) else None


def _with_config_file(flags: list[Flag]) -> list[Flag]:
    """Add the flags in vLLM's --config file, which the command line overrides."""
    if file := last_value(flags, "config"):
        with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
            return [*parse_flags(render(dict(yaml.safe_load(Path(file).read_bytes())))), *flags]
    return flags
