import json

import pytest

from serving.catalog.plan import Overrides
from serving.catalog.recipes import load_recipe
from serving.engine.launch_warnings import launch_warnings
from serving.errors import DoesNotFitError, EngineError, UsageError
from serving.stack.gpu_sharing import check_host_memory, find_conflicts, with_sleep_mode
from serving.stack.placement import place


def gpu_indices(environment, *names, gpu=None, replicas=1, **overrides):
    placements = place([load_recipe(n) for n in names], gpu, replicas, Overrides(environment=environment, **overrides))
    return [[[device.index for device in replica] for replica in placement.replicas] for placement in placements]


def test_each_engine_gets_gpus_of_its_own(host_with):
    assert gpu_indices(host_with(*["h200"] * 6), "qwen3-omni", "demo", "gemma-4", replicas=2) == [
        [[0, 1], [2, 3]],
        [[], []],
        [[4], [5]],
    ]


def test_a_recipe_takes_a_smaller_layout_to_leave_room_for_the_next(host_with):
    host = host_with(*["h200"] * 8)
    assert gpu_indices(host, "glm-5.3") == [[list(range(8))]]
    assert gpu_indices(host, "glm-5.3", "gemma-4") == [[[0, 1, 2, 3]], [[4]]]


def test_too_few_gpus_are_shared_and_only_models_on_the_same_gpu_conflict(host_with):
    recipes = [load_recipe(name) for name in ("gemma-4", "llama-4", "demo", "nemotron-3")]
    placements = place(recipes, None, 1, Overrides(environment=host_with("h200", "h200")))
    assert [[device.index for device in each.replicas[0]] for each in placements] == [[0], [1], [], [0]]
    assert find_conflicts(placements, forced=False) == {"gemma-4": {"nemotron-3"}, "nemotron-3": {"gemma-4"}}
    assert with_sleep_mode(placements[0], 2).plan.flags[-3:] == (
        "--enable-sleep-mode",
        "--gpu-memory-utilization",
        "0.91",
    )


def test_models_that_fit_in_gpu_memory_together_do_not_conflict(host_with):
    overrides = Overrides(environment=host_with("h200"), flags=["--gpu-memory-utilization", "0.45"])
    placements = place([load_recipe("gemma-4"), load_recipe("llama-4")], None, 1, overrides)
    assert find_conflicts(placements, forced=False) == {}
    assert find_conflicts(placements, forced=True).keys() == {"gemma-4", "llama-4"}
    assert with_sleep_mode(placements[0], 1).plan.flags[-1] == "0.45"


def test_too_little_host_memory_for_sleep_is_rejected(host_with):
    recipes = [load_recipe("gemma-4"), load_recipe("nemotron-3")]
    placements = place(recipes, None, 1, Overrides(environment=host_with("h200")))
    check_host_memory(placements, 48 * 2**30)
    with pytest.raises(DoesNotFitError, match=r"\(gemma-4 24 GiB, nemotron-3 24 GiB\), and it has 47 GiB free"):
        check_host_memory(placements, 47 * 2**30)


def test_cuda_visible_devices_is_obeyed_by_number_and_by_uuid(host_with):
    assert gpu_indices(host_with(*["b200"] * 4, CUDA_VISIBLE_DEVICES="3, GPU-1"), "gemma-4", replicas=2) == [[[3], [1]]]


def test_an_h100_uses_the_h200_presets_with_its_own_memory(host_with):
    assert gpu_indices(host_with("h200"), "llama-4-fp8") == [[[0]]]
    with pytest.raises(DoesNotFitError, match=r"llama-4-fp8 2\), and this host has 1"):
        gpu_indices(host_with("h100"), "llama-4-fp8")


def test_gpus_of_another_type_are_not_used(host_with):
    assert gpu_indices(host_with("a100", "h200", "b200"), "gemma-4", gpu="B200") == [[[2]]]
    assert gpu_indices(host_with("a100", "h200"), "gemma-4") == [[[1]]]


@pytest.mark.parametrize(
    ("host", "recipes", "options", "error", "message"),
    [
        ([], ["gemma-4"], {}, DoesNotFitError, "this host has no NVIDIA GPU"),
        (["a100"], ["gemma-4"], {}, DoesNotFitError, "this host has NVIDIA A100"),
        (["h200"], ["gemma-4"], {"gpu": "b200"}, DoesNotFitError, "set to b200, but this host has NVIDIA H200"),
        (["h200", "b200"], ["gemma-4"], {}, UsageError, "--gpu b200 or --gpu h200"),
        (["h200"], ["gemma-4"], {"replicas": 2}, DoesNotFitError, r"\(gemma-4 2\), and this host has 1"),
        (["h200"] * 2, ["gemma-4"], {"flags": ["-tp", "4"]}, DoesNotFitError, r"\(gemma-4 4\)"),
        (["h200"] * 8, ["glm-5.3-bf16"], {}, DoesNotFitError, "spans 2 nodes"),
        ([], ["demo", "demo"], {}, UsageError, "--replicas"),
    ],
)
def test_what_cannot_be_placed_is_rejected(host_with, host, recipes, options, error, message):
    with pytest.raises(error, match=message):
        gpu_indices(host_with(*host), *recipes, **options)


def test_a_broken_driver_is_not_mistaken_for_no_gpu(host_with, tmp_path):
    environment = host_with()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    with pytest.raises(EngineError, match="Driver/library version mismatch"):
        gpu_indices(environment, "gemma-4")
    assert gpu_indices(environment, "demo") == [[[]]]


def warnings(environment, name, gpu=None, **overrides):
    overrides = Overrides(environment=environment, **overrides)
    [placement] = place([load_recipe(name)], gpu, 1, overrides)
    return " ".join(launch_warnings(placement.recipe, placement.plan, gpu, overrides))


def test_falling_back_to_the_cpu_on_a_gpu_host_warns(host_with, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("checkpoint: a/b\ngpus: {cpu: {}, h200: {}}")
    for name, gpu in [(str(recipe), "a100"), (str(recipe), "b200"), ("demo", "h200")]:
        assert f"runs on the CPU, as it has no layout for this host's NVIDIA {gpu.upper()}" in warnings(
            host_with(gpu), name
        )
    assert warnings(host_with("a100"), str(recipe), "cpu") == ""
    assert warnings(host_with("h200"), str(recipe)) == warnings(host_with(), str(recipe)) == ""


def test_a_checkpoint_of_another_or_unknown_family_warns_about_the_template_and_parsers(host_with, tmp_path):
    host = host_with("h200")

    def with_type(model_type, *flags):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return warnings(host, "llama-4", checkpoint=str(tmp_path), flags=flags)

    assert with_type("llama4") == with_type("llama4_text") == warnings(host, "llama-4") == ""
    assert "tool-call-parser 'llama4_pythonic', chat-template 'llama-4.jinja', which" in with_type("llama")
    assert "tool-call-parser" not in with_type("llama", "--tool-call-parser", "hermes")
    assert with_type("llama", "--tool-call-parser", "hermes", "--chat-template", "mine.jinja") == ""
    assert "llama-4.jinja" in with_type(["llama4"])
    assert "llama-4.jinja" in warnings(host, "llama-4", checkpoint="other/model")
