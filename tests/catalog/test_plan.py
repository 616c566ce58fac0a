import json

import pytest

from serving.catalog.flags import parse_flags
from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch, presets
from serving.catalog.recipes import Recipe, load_recipe
from serving.errors import DoesNotFitError, UsageError


def plan(recipe, gpu, available=None, **overrides):
    if isinstance(recipe, dict):
        recipe = Recipe.model_validate({"name": "mine", "checkpoint": "org/model", "gpus": {gpu: {}}} | recipe)
    else:
        recipe = load_recipe(recipe)
    return plan_launch(recipe, find_gpu(gpu), Overrides(**overrides), available=available)


def values(launch_plan, name):
    return [value for flag in parse_flags(launch_plan.flags) if flag.name == name for value in flag.values]


def test_later_options_win():
    recipe = {"options": {"dtype": "half"}}
    layout = recipe | {"gpus": {"cpu": {"options": {"dtype": "bfloat16"}}}}
    plans = [plan({}, "cpu"), plan(recipe, "cpu"), plan(layout, "cpu"), plan(layout, "cpu", flags=["--dtype=auto"])]
    assert [values(each, "dtype") for each in plans] == [["float32"], ["half"], ["bfloat16"], ["auto"]]


def test_the_users_environment_wins_unless_it_is_the_images_preset():
    recipe = {"env": {"MAX_JOBS": 2}}
    image = presets(find_gpu("b200"))
    assert plan(recipe, "b200", environment=image).env["MAX_JOBS"] == "2"
    assert plan(recipe, "b200", environment=image | {"MAX_JOBS": "3"}).env["MAX_JOBS"] == "3"


def test_each_option_value_is_one_argument():
    options = {"a": True, "b": False, "c": [1, "x y"], "d": {"k": "$(v)"}, "e": -1, "enforce-eager": None}
    flags = plan({"options": options}, "cpu").flags
    assert flags[flags.index("--a") :] == ("--a", "--no-b", "--c", "1", "x y", "--d", '{"k":"$(v)"}', "--e=-1")
    assert "--enforce-eager" not in flags


def test_a_negated_flag_removes_the_recipes_switch():
    assert "--enable-expert-parallel" not in plan("glm-5.3", "h200", flags=["--no-enable-expert-parallel"]).flags


def test_a_dotted_flag_changes_one_key_of_the_recipes_object():
    changed = plan("glm-5.3", "b200", flags=["-sc.num_speculative_tokens", "1"])
    assert json.loads(*values(changed, "speculative-config")) == {"method": "mtp", "num_speculative_tokens": 1}


def test_a_flag_beats_the_stages_own_settings():
    stages = json.loads(*values(plan("qwen3-omni", "h200", 1, flags=["--max-num-seqs", "2"]), "stage-overrides"))
    assert [stage["devices"] for stage in stages.values()] == ["0", "0", "0"]
    assert not any("max_num_seqs" in stage for stage in stages.values())


def test_an_engine_serves_under_its_name_and_its_checkpoint_id():
    own = plan({"revision": "abc"}, "h200")
    assert (values(own, "served-model-name"), values(own, "revision")) == (["mine", "org/model"], ["abc"])
    moved = plan({"revision": "abc"}, "h200", checkpoint="/weights")
    assert (moved.arguments[:2], moved.served_names) == (["serve", "/weights"], ("mine", "org/model", "/weights"))
    assert values(moved, "revision") == []


def test_usage_reporting_is_off():
    assert plan("demo", "cpu").env["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("recipe", "overrides", "count", "tensor", "pipeline"),
    [
        ("gemma-4", {}, 1, [], []),
        ("gemma-4", {"gpu_count": 4}, 4, ["4"], []),
        ("gemma-4", {"flags": ["-tp", "4"]}, 4, ["4"], []),
        ("gemma-4", {"flags": ["--tensor_parallel_size=2", "-pp", "2"]}, 4, ["2"], ["2"]),
        ("gemma-4", {"flags": ["-dp", "2"]}, 2, [], []),
        ("glm-5.3", {"flags": ["-pp", "2"]}, 8, ["4"], ["2"]),
        ("glm-5.3", {"available": 5}, 4, ["4"], []),
        ("glm-5.3-bf16", {"available": 8}, 16, ["8"], ["2"]),
        ("glm-5.3-bf16", {"flags": ["-tp", "16"]}, 16, ["16"], []),
    ],
)
def test_parallel_sizes_and_the_gpu_count_agree(recipe, overrides, count, tensor, pipeline):
    result = plan(recipe, "b200", **overrides)
    assert result.gpu_count == count
    assert (values(result, "tensor-parallel-size"), values(result, "pipeline-parallel-size")) == (tensor, pipeline)


def test_a_gpu_with_less_memory_needs_a_larger_count():
    assert plan({"weights-gb": 100}, "h200").gpu_count == 1
    assert plan({"weights-gb": 100}, "h100").gpu_count == 2


@pytest.mark.parametrize(
    ("recipe", "gpu", "overrides", "error", "message"),
    [
        ("glm-5.3", "rtx5090", {}, DoesNotFitError, "does not run on rtx5090: .* It runs on: h200, b200"),
        ("gemma-4", "cpu", {}, DoesNotFitError, "it needs a GPU"),
        ("glm-5.3", "h200", {"available": 2}, DoesNotFitError, "needs 4 x h200 on this host, which has 2"),
        ("glm-5.3", "h200", {"gpu_count": 2}, DoesNotFitError, "The nearest uses 4"),
        ("qwen3-omni", "h200", {"gpu_count": 3}, DoesNotFitError, "The nearest uses 2"),
        ("glm-5.3-fp8", "h100", {}, DoesNotFitError, "GPUs of 80 GiB"),
        ("gemma-4", "h200", {"gpu_count": 4, "flags": ["-tp", "2"]}, UsageError, "uses 2 GPUs, not 4"),
        ("gemma-4", "h200", {"flags": ["-tp", "two"]}, UsageError, "whole number"),
        ("gemma-4", "h200", {"flags": ["eager"]}, UsageError, "Expected a vLLM flag"),
        ("gemma-4", "h20", {}, UsageError, "Did you mean 'h200'"),
        ("gemma4", "h200", {}, UsageError, "Did you mean 'gemma-4'"),
    ],
)
def test_a_request_that_cannot_work_names_the_nearest_choice(recipe, gpu, overrides, error, message):
    with pytest.raises(error, match=message):
        plan(recipe, gpu, **overrides)
