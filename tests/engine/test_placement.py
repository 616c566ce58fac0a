import pytest

from serving.catalog.plan import Overrides
from serving.catalog.recipes import load_recipe
from serving.engine.placement import place
from serving.errors import DoesNotFitError, EngineError, UsageError


def cards(environment, *names, gpu=None, replicas=1, **overrides):
    placements = place([load_recipe(n) for n in names], gpu, replicas, Overrides(environment=environment, **overrides))
    return [[[device.index for device in replica] for replica in placement.replicas] for placement in placements]


def test_each_engine_gets_gpus_of_its_own(host_with):
    assert cards(host_with(*["h200"] * 6), "qwen3-omni", "demo", "gemma-4", replicas=2) == [
        [[0, 1], [2, 3]],
        [[], []],
        [[4], [5]],
    ]


def test_a_recipe_takes_a_smaller_layout_to_leave_room_for_the_next(host_with):
    host = host_with(*["h200"] * 8)
    assert cards(host, "glm-5.3") == [[list(range(8))]]
    assert cards(host, "glm-5.3", "gemma-4") == [[[0, 1, 2, 3]], [[4]]]


def test_cuda_visible_devices_is_obeyed_by_number_and_by_uuid(host_with):
    assert cards(host_with(*["b200"] * 4, CUDA_VISIBLE_DEVICES="3, GPU-1"), "gemma-4", replicas=2) == [[[3], [1]]]


def test_an_h100_uses_the_h200_presets_with_its_own_memory(host_with):
    assert cards(host_with("h200"), "llama-4-fp8") == [[[0]]]
    with pytest.raises(DoesNotFitError, match=r"llama-4-fp8 2\), and this host has 1"):
        cards(host_with("h100"), "llama-4-fp8")


def test_cards_of_another_kind_are_left_alone(host_with):
    assert cards(host_with("a100", "h200", "b200"), "gemma-4", gpu="B200") == [[[2]]]
    assert cards(host_with("a100", "h200"), "gemma-4") == [[[1]]]


@pytest.mark.parametrize(
    ("host", "recipes", "options", "error", "message"),
    [
        ([], ["gemma-4"], {}, DoesNotFitError, "this host has no NVIDIA GPU"),
        (["a100"], ["gemma-4"], {}, DoesNotFitError, "this host has NVIDIA A100"),
        (["h200"], ["gemma-4"], {"gpu": "b200"}, DoesNotFitError, "set to b200, but this host has NVIDIA H200"),
        (["h200", "b200"], ["gemma-4"], {}, UsageError, "--gpu b200 or --gpu h200"),
        (["h200"], ["gemma-4", "llama-4"], {}, DoesNotFitError, r"\(gemma-4 1, llama-4 1\), and this host has 1"),
        (["h200"] * 2, ["gemma-4"], {"flags": ["-tp", "4"]}, DoesNotFitError, r"\(gemma-4 4\)"),
        (["h200"] * 8, ["glm-5.3-bf16"], {}, DoesNotFitError, "spans 2 nodes"),
        ([], ["demo", "demo"], {}, UsageError, "--replicas"),
    ],
)
def test_what_cannot_be_placed_is_refused(host_with, host, recipes, options, error, message):
    with pytest.raises(error, match=message):
        cards(host_with(*host), *recipes, **options)


def test_a_broken_driver_is_not_mistaken_for_no_gpu(host_with, tmp_path):
    environment = host_with()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch\nexit 18\n")
    with pytest.raises(EngineError, match="Driver/library version mismatch"):
        cards(environment, "gemma-4")
    assert cards(environment, "demo") == [[[]]]
