"""A program written against a release keeps working, and the files that its users stored still open."""

import json
from pathlib import Path

import pytest
import yaml

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.gateway.config.reloading import LiveConfig
from tests.released import surface
from tests.released.surface import RELEASES

ROOT = Path(__file__).parents[2]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def offered():
    return {line for part in surface.PARTS for line in part(ROOT)}


@each_release
def test_commands_variables_keys_routes_fields_and_metrics_remain(release, offered):
    assert [line for line in (release / "surface.txt").read_text().splitlines() if line not in offered] == []


@pytest.mark.parametrize(
    "path",
    [path for release in RELEASES for path in sorted(release.glob("recipes/*.yaml"))],
    ids=lambda path: f"{path.parents[1].name}-{path.stem}",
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
    assert set(settings.keys) == set(yaml.safe_load((release / "keys.yaml").read_text())["keys"])


def test_budgets_and_a_store_open_whole():
    settings = LiveConfig(ROOT / "tests/released/0.2.0/gateway.yaml", "0.0.0.0", {})
    mine, key = settings.config.models["mine"], settings.keys["nightly"]
    assert (list(mine.adapters), list(mine.fallbacks), mine.wait) == (["sql"], ["gemma-4"], 30)
    assert (key.tokens_per_minute, key.tokens_per_day, key.tokens_per_month) == (1000, 20_000, 300_000)
    assert (key.weight, key.batch, key.expires.year) == (0.5, True, 2099)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/released/*/reference.json")), ids=lambda path: path.parent.name
)
def test_a_reference_opens_whole(path):
    assert load_reference(path).model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())
