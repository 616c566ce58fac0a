"""`up` gives the guard a reference only where it was made for the engine that starts."""

import json
import os
import shutil

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.catalog.reference_match import fp8_prefill_of, reference_for, target_of
from serving.errors import UsageError
from serving.messages.reference import FP8_SWITCH
from serving.plugins.hopper.precision import FP8_PREFILL_ENV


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


# As release 0.2 wrote them, when FP8 prefill was the default.
WITHOUT_FP8, WITH_FP8 = {"noisier_switches": ["", "1"]}, {"fp8_prefill": True}


@pytest.mark.parametrize(
    ("floor", "in_recipe", "in_environment", "is_used", "warning"),
    [
        (WITHOUT_FP8, None, None, True, None),
        (WITHOUT_FP8, "0", None, True, None),
        (WITHOUT_FP8, "1", None, False, f"without {FP8_PREFILL_ENV}=1"),
        (WITHOUT_FP8, "0", "1", False, f"without {FP8_PREFILL_ENV}=1"),
        (WITH_FP8, None, "1", True, None),
        (WITH_FP8, None, None, True, "Make it again"),
    ],
)
def test_the_reference_must_match_the_engines_fp8_prefill(
    tmp_path, monkeypatch, floor, in_recipe, in_environment, is_used, warning
):
    made = json.loads(load_recipe("demo").reference.read_text()) | {"gpu": "h200", **floor}
    (tmp_path / "mine.json").write_text(json.dumps(made))
    settings = {"checkpoint": "org/mine", "reference": "mine.json", "gpus": {"h200": {}}}
    (tmp_path / "mine.yaml").write_text(
        json.dumps(settings | {"env": {FP8_PREFILL_ENV: in_recipe} if in_recipe else {}})
    )
    monkeypatch.setenv(FP8_PREFILL_ENV, in_environment or "")
    if not in_environment:
        monkeypatch.delenv(FP8_PREFILL_ENV)
    recipe, warnings = load_recipe(str(tmp_path / "mine.yaml")), []
    plan = plan_launch(recipe, find_gpu("h200"), Overrides(environment=dict(os.environ)))
    assert (reference_for(recipe, plan, warnings.append) is not None) == is_used
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_a_wrong_value_of_the_switch_is_rejected(monkeypatch):
    monkeypatch.setenv(FP8_PREFILL_ENV, "yes")
    with pytest.raises(UsageError, match=f"{FP8_SWITCH} must be 0 or 1, not 'yes'"):
        fp8_prefill_of(plan_launch(load_recipe("gemma-4"), find_gpu("h200")))


def test_the_rounding_target_follows_the_gpu_and_the_kv_cache_dtype():
    assert target_of(plan_launch(load_recipe("gemma-4"), find_gpu("b200"))) == {"capability": 100, "fp8_cache": True}
    assert target_of(plan_launch(load_recipe("demo"), find_gpu("cpu"))) == {"capability": 0, "fp8_cache": None}
