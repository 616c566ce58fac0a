"""Pins and downloads everything that an engine would read from the hub."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from serving.auto_recipe.generator import is_checkpoint
from serving.catalog.gpus import find_gpu
from serving.catalog.layouts import why_unsupported
from serving.catalog.plan import LaunchPlan, Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.engine.checkpoints.cluster_pins import CONFIG_MAP, GENERATION, ClusterPins
from serving.engine.checkpoints.downloads import Download, check_disk
from serving.engine.checkpoints.hub import Hub, is_hub_id
from serving.engine.checkpoints.pinned_plan import PinnedPlan, Source
from serving.engine.checkpoints.revisions import known_commit, newest_commit, pin_commit, save_pin
from serving.preflight.deployment import recipe_for


def plans_to_pull(target: str, gpu: str | None, overrides: Overrides) -> list[LaunchPlan]:
    """Return the plans to download for. Without `gpu` there is one per GPU type, since the draft model may differ."""
    if is_checkpoint(target):
        return [plan_launch(recipe_for(target, overrides), find_gpu(gpu or "h200"), overrides)]
    recipe = load_recipe(target)
    gpu_types = (
        [find_gpu(gpu)] if gpu else [each for each in map(find_gpu, recipe.gpus) if not why_unsupported(recipe, each)]
    )
    return [plan_launch(recipe, each, overrides) for each in gpu_types]


class Pull:
    """With `update`, a pin moves only after its new commit is downloaded, so a restart meanwhile is unaffected."""

    def __init__(self, plans: Sequence[LaunchPlan], *, update: bool) -> None:
        name = os.environ.get(CONFIG_MAP)
        cluster = ClusterPins(name, int(os.environ.get(GENERATION, "0"))) if name else None
        self._resolve = cluster.commit if cluster else newest_commit if update else pin_commit
        self._update = update
        self._commits: dict[tuple[str, str | None], str] = {}
        pinned_plans = [PinnedPlan(plan, self._commit) for plan in plans]
        self._sources: dict[Source, Hub] = {source: each.hub for each in pinned_plans for source in each.sources}
        self._local_checkpoints = dict.fromkeys(plan.checkpoint for plan in plans if not is_hub_id(plan.checkpoint))

    def _commit(self, repository: str, revision: str | None, hub: Hub) -> str:
        if (repository, revision) not in self._commits:
            self._commits[repository, revision] = self._resolve(repository, revision, hub)
        return self._commits[repository, revision]

    def download(self, say: Callable[[str], None]) -> dict[Path, str]:
        """Download everything, and map each folder to its checkpoint."""
        downloads = [Download(checkpoint, None) for checkpoint in self._local_checkpoints]
        downloads += [
            Download(each.repository, each.commit, each.load_options, hub) for each, hub in self._sources.items()
        ]
        check_disk(downloads)
        return {download.run(say): download.checkpoint for download in downloads}

    def save_pins(self) -> list[str]:
        """Save the pins, and return a status line for each repository."""
        lines: dict[tuple[str, str | None], str] = {}
        for source, hub in self._sources.items():
            earlier = known_commit(source.repository, source.revision, hub)
            save_pin(source.repository, source.revision, source.commit, hub, update=self._update)
            moved = f" It was at {earlier}, which engines serve until they restart."
            line = source.describe() + (moved if self._update and earlier not in (None, source.commit) else "")
            lines.setdefault((source.repository, source.revision), line)
        return list(lines.values())
