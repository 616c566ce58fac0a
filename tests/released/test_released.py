"""A program written against a release keeps working, and the files that its users stored still open."""

from pathlib import Path

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.gateway.config.reloading import LiveConfig
from tests.released import surface
from tests.released.surface import RELEASES

ROOT = Path(__file__).parents[2]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_commands_variables_keys_routes_fields_and_metrics_remain(release):
    offered = {line for part in surface.PARTS for line in part(ROOT)}
    assert [line for line in (release / "surface.txt").read_text().splitlines() if line not in offered] == []


@pytest.mark.parametrize(
    "path",
    [path for release in RELEASES for path in sorted(release.glob("recipes/*.yaml"))],
    ids=lambda path: path.stem,
)
def test_a_recipe_plans_on_each_of_its_layouts(path):
    recipe = load_recipe(str(path))
    usable = [(gpu, layout) for gpu, layouts in recipe.gpus.items() for layout in layouts if not layout.unsupported]
    assert usable
    for gpu, layout in usable:
        count = None if gpu == "cpu" else layout.count
        assert plan_launch(recipe, find_gpu(gpu), Overrides(gpu_count=count)).checkpoint == recipe.checkpoint


@each_release
def test_the_gateway_and_keys_files_open_whole(release):
    settings = LiveConfig(release / "gateway.yaml", "0.0.0.0", {})
    mine, team = settings.config.models["mine"], settings.keys["search-team"]
    assert (mine.guard, mine.routing, mine.queue, mine.stored_responses) == ("warn", "round-robin", 16, True)
    assert mine.known_answers.prompts[0].ask == "What is 2 + 2?"
    assert (list(team.models), team.requests_per_minute, team.concurrency) == (["gemma-4"], 600, 32)
    assert set(settings.keys) == {"admin", "search-team"}
