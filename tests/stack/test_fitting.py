"""`up` gives the guard a reference only where it was made for the engine that starts."""

import json
import shutil

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.stack.fitting import reference_for, target_of


@pytest.mark.parametrize(
    ("gpu", "overrides", "warning"),
    [
        ("cpu", {}, None),
        ("cpu", {"checkpoint": "org/other"}, "the recipe's own checkpoint"),
        ("cpu", {"revision": "v2"}, "the recipe's own checkpoint"),
        ("cpu", {"flags": ["--kv-cache-dtype", "fp8"]}, "it is for cpu"),
        ("b200", {}, "it is for cpu"),
    ],
)
def test_a_reference_for_something_else_is_left_out_with_a_warning(tmp_path, gpu, overrides, warning):
    shutil.copy(load_recipe("demo").reference, tmp_path / "mine.json")
    settings = {"checkpoint": "org/mine", "reference": "mine.json", "gpus": {"cpu": {}, "b200": {}}}
    (tmp_path / "mine.yaml").write_text(json.dumps(settings))
    recipe, warnings = load_recipe(str(tmp_path / "mine.yaml")), []
    found = reference_for(recipe, plan_launch(recipe, find_gpu(gpu), Overrides(**overrides)), warnings.append)
    assert (found is None, [warning in each for each in warnings]) == ((True, [True]) if warning else (False, []))


def test_the_floor_is_for_the_card_and_the_recipes_cache():
    assert target_of(plan_launch(load_recipe("gemma-4"), find_gpu("b200"))) == {"capability": 100, "fp8_cache": True}
    assert target_of(plan_launch(load_recipe("demo"), find_gpu("cpu"))) == {"capability": 0, "fp8_cache": None}
