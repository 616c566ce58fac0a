"""The Hopper plugin inside real vLLM layers, as far as that needs no GPU. tests/gpu runs its kernels."""

import pytest

from serving.plugins.hopper.schedules import nearest_ladder, read_table, write_table
from serving.plugins.hopper.tiling import Activation
from tests.in_engine.case_runner import run_cases


@pytest.fixture(scope="module")
def seen(patched_python):
    cases = ("compiled_formats", "selections", "expert_errors", "dense_layers", "memory_against_marlin")
    cases += ("compilations", "paths_taken", "routed_layers", "largest_stored_scales", "heads")
    return run_cases(
        patched_python, "tests.plugins.hopper_cases", *cases, "wrong_weights", "nan_scale", "on_an_old_driver"
    )


def test_the_layout_loses_no_weight(seen):
    assert seen["wrong_weights"] == [0, 0, 0]


def test_small_block_scales_are_raised_so_that_fp8_keeps_their_weights(seen):
    assert seen["largest_stored_scales"] == [448, 256, 256]


def test_the_kernels_compile(seen):
    assert seen["compiled_formats"] == ["ELF"] * 16


def test_a_kernel_is_compiled_again_only_if_its_file_is_damaged_outdated_or_cannot_be_kept(seen):
    assert seen["compilations"] == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("checkpoint", ["ModelOpt NVFP4", "compressed-tensors NVFP4", "ModelOpt NVFP4, weights only"])
def test_large_batches_take_fp8_only_where_the_switch_says_so(seen, checkpoint):
    for switch, large in {"": "bf16", "0": "bf16", "1": "fp8"}.items():
        assert seen["paths_taken"][f"{checkpoint}, {switch}"] == ["few", "bf16", large]
    assert "PATCHBAY_FP8_PREFILL" in seen["paths_taken"][f"{checkpoint}, yes"]


def test_only_a_plain_softmax_router_is_fused(seen):
    assert list(seen["routed_layers"]) == ["renormalized", "not renormalized"]
    assert max(seen["routed_layers"].values()) < 0.01


@pytest.mark.parametrize("case", ["ModelOpt", "weight-only", "compressed-tensors"])
def test_it_is_selected_on_hopper(seen, case):
    assert seen["selections"][case] == ["HopperExperts", []]


@pytest.mark.parametrize("case", ["named backend", "B200"])
def test_it_stands_aside_silently(seen, case):
    chosen, lines = seen["selections"][case]
    assert chosen != "HopperExperts"
    assert lines == []


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("hidden size", "288"),
        ("activation", "GELU"),
        ("clamp", "clamped"),
        ("bias", "bias"),
        ("many experts", "1024"),
        ("LoRA", "LoRA"),
        ("pruned", "pruned"),
    ],
)
def test_what_it_does_not_cover_goes_to_a_stock_backend_with_one_line(seen, case, cause):
    chosen, (line,) = seen["selections"][case]
    assert chosen == ("MarlinExperts" if case == "LoRA" else "HummingIndexedExperts")
    assert cause in line


def test_a_vllm_layer_hands_the_kernels_the_right_weights_and_routing(seen):
    assert len(seen["expert_errors"]) == 8
    assert {case: error for case, error in seen["expert_errors"].items() if not error < 0.01} == {}


def test_the_weights_take_no_more_memory_than_marlins(seen):
    assert max(seen["memory_against_marlin"]) <= 1.02


def test_a_nan_scale_is_refused(seen):
    assert "NaN" in seen["nan_scale"]


def test_a_dense_layer_is_unpacked_for_a_large_batch_only(seen):
    assert len(seen["dense_layers"]) == 3
    for case, (error, small_went_to_marlin, large_made_locks) in seen["dense_layers"].items():
        assert error < 0.005, case
        assert small_went_to_marlin, case
        assert large_made_locks, "vLLM may warm up on large batches alone, and makes no locks later"


def test_a_head_is_never_unpacked_and_never_runs_in_fp8(seen):
    assert seen["heads"] == {"256": ["tiles"], "192": ["marlin"]}


def test_dense_layers_are_declined_where_the_driver_cannot_run_marlin(seen):
    assert seen["on_an_old_driver"] == [False, "needs a newer NVIDIA driver"]


def test_every_schedule_has_room_for_its_pipeline():
    for ladder in read_table():
        activation = Activation.SILU if ladder.gated else Activation.RELU2
        for schedule in ladder.rungs.values():
            assert schedule.up.tokens == schedule.down.tokens
            assert min(schedule.up.stages(activation), schedule.down.stages(Activation.NONE)) >= 2


@pytest.mark.parametrize("gated", [True, False])
def test_any_shape_and_batch_has_a_schedule(gated):
    ladder = nearest_ladder(48, 16384, gated)
    assert ladder.gated == gated
    assert ladder.at(1e-3).up.tokens == 80
    assert ladder.at(1e5).up.tokens >= 128


def test_the_table_survives_a_rewrite(tmp_path):
    write_table(read_table(), tmp_path / "table.json")
    assert read_table(tmp_path / "table.json") == read_table()
