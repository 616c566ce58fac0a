"""The Hopper plugin inside real vLLM layers, as far as that needs no GPU. tests/gpu runs its kernels."""

from pathlib import Path

import pytest

from serving.plugins import hopper
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.tuned_configs import configs_for_shape, read_table, write_table
from tests.in_engine.case_runner import run_cases


@pytest.fixture(scope="module")
def seen(patched_python):
    cases = ("compiled_formats", "selections", "expert_errors", "dense_layers", "memory_against_marlin")
    cases += ("compilations", "dispatched_kernels", "routed_layers", "largest_stored_scales", "lm_heads")
    cases += (
        "op_errors",
        "speech_errors",
        "moe_layers",
        "tests.plugins.jit_cases:driver_arguments",
        "tests.plugins.jit_cases:launch_configs",
    )
    return run_cases(
        patched_python, "tests.plugins.hopper_cases", *cases, "wrong_weights", "nan_scale", "on_an_old_driver"
    )


def test_the_layout_loses_no_weight(seen):
    assert seen["wrong_weights"] == [0, 0, 0]


def test_small_block_scales_are_raised_so_that_fp8_keeps_their_weights(seen):
    assert seen["largest_stored_scales"] == [448, 256, 256]


def test_the_kernels_compile(seen):
    assert seen["compiled_formats"] == ["ELF"] * 21


def test_a_kernel_is_compiled_again_only_if_its_cache_file_is_damaged_outdated_or_unwritable(seen):
    assert seen["compilations"] == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("checkpoint", ["ModelOpt NVFP4", "compressed-tensors NVFP4", "ModelOpt NVFP4, weights only"])
def test_large_batches_use_fp8_only_with_fp8_prefill(seen, checkpoint):
    for switch, large in {"": "bf16", "0": "bf16", "1": "fp8"}.items():
        assert seen["dispatched_kernels"][f"{checkpoint}, {switch}"] == ["gemv", "bf16", large]
    assert "PATCHBAY_FP8_PREFILL" in seen["dispatched_kernels"][f"{checkpoint}, yes"]


def test_only_a_plain_softmax_router_is_fused(seen):
    cases = dict(seen["routed_layers"])
    assert max(cases.pop("renormalized"), cases.pop("not renormalized")) < 0.01
    line = "vLLM's MoE runner keeps its own router: Patchbay's does not support this routing method."
    assert cases == dict.fromkeys(("sigmoid", "biased", "own function"), line)


@pytest.mark.parametrize("side", ["input", "output"])
def test_the_moe_layer_applies_the_router_weight_on_the_models_side(seen, side):
    assert seen["moe_layers"][side] < 0.02


def test_every_op_matches_float32_on_the_emulated_kernels(seen):
    assert {op: error for op, error in seen["op_errors"]["errors"].items() if not error < 1} == {}


@pytest.mark.parametrize("case", ["streams", "an evicted stream"])
def test_code2wav_in_chunks_is_as_close_to_one_whole_decoding_as_transformers_in_bf16(seen, case):
    assert seen["speech_errors"][case] < 1


@pytest.mark.parametrize("kernel", sorted(path.stem for path in Path(hopper.__file__).parent.glob("cuda/*/*.cu")))
def test_swapping_any_two_arguments_of_a_kernel_is_detected(seen, kernel):
    detected_by = seen["op_errors"]["swaps"][kernel]
    assert detected_by["type check"] + detected_by["result"]
    # Both are always the hidden size over 64.
    assert detected_by["nothing"] == ([["up_chunks", "down_slabs"]] if kernel == "moe_gemm_fused" else [])


def test_the_driver_gets_the_arguments_in_the_kernels_order(seen):
    assert seen["driver_arguments"]["good"] == ["input", "output", -1, 2]


def test_each_launch_has_its_own_grid_cluster_size_and_stream(seen):
    small, large = [2, 1, 1], [4, 3, 2]
    assert seen["launch_configs"] == [[small, 1, 5], [large, 1, 5], [large, 2, 5], [large, 2, 6], [small, 1, 5]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("missing", "missing arguments ['output']"),
        ("extra", "unknown arguments ['rows']"),
        ("misspelt", "missing arguments ['total_vectors'], unknown arguments ['all_vectors']"),
        ("wrong dtype", "input must be a tensor of torch.bfloat16, not torch.float16"),
        ("None for a tensor", "input must be a tensor"),
        ("int for a tensor", "input must be a tensor"),
        ("tensor for an int", "row_vectors must be an int"),
        ("float for an int", "row_vectors must be an int"),
        ("too large", "2147483647"),
    ],
)
def test_a_launch_that_does_not_match_the_kernel_is_rejected(seen, case, message):
    assert message in seen["driver_arguments"][case]


@pytest.mark.parametrize("case", ["ModelOpt", "weight-only", "compressed-tensors"])
def test_it_is_selected_on_hopper(seen, case):
    assert seen["selections"][case] == ["HopperExperts", []]


@pytest.mark.parametrize("case", ["named backend", "B200"])
def test_it_is_skipped_without_a_log_line(seen, case):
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
def test_an_unsupported_layer_goes_to_a_stock_backend_with_one_line(seen, case, cause):
    chosen, (line,) = seen["selections"][case]
    assert chosen == ("MarlinExperts" if case == "LoRA" else "HummingIndexedExperts")
    assert cause in line


def test_a_vllm_layer_hands_the_kernels_the_right_weights_and_routing(seen):
    assert len(seen["expert_errors"]) == 8
    assert {case: error for case, error in seen["expert_errors"].items() if not error < 0.01} == {}


def test_the_weights_take_no_more_memory_than_marlins(seen):
    assert max(seen["memory_against_marlin"]) <= 1.02


def test_a_nan_scale_is_rejected(seen):
    assert "NaN" in seen["nan_scale"]


def test_a_dense_layer_is_dequantized_for_a_large_batch_only(seen):
    assert len(seen["dense_layers"]) == 3
    for case, (error, small_went_to_marlin, large_made_locks) in seen["dense_layers"].items():
        assert error < 0.005, case
        assert small_went_to_marlin, case
        assert large_made_locks, "vLLM may warm up on large batches alone, and makes no locks later"


def test_an_lm_head_is_never_dequantized_and_never_runs_in_fp8(seen):
    assert seen["lm_heads"] == {"256": ["gemm"], "192": ["marlin"]}


def test_dense_layers_are_declined_where_the_driver_cannot_run_marlin(seen):
    assert seen["on_an_old_driver"] == [False, "needs a newer NVIDIA driver"]


def test_every_config_has_room_for_its_pipeline():
    for tuned in read_table():
        activation = Activation.SILU if tuned.gated else Activation.RELU2
        for config in tuned.by_tokens_per_expert.values():
            assert config.up.tokens == config.down.tokens
            assert min(config.up.stages(activation), config.down.stages(Activation.NONE)) >= 2


@pytest.mark.parametrize("gated", [True, False])
def test_any_shape_and_batch_has_a_config(gated):
    tuned = configs_for_shape(48, 16384, gated)
    assert tuned.gated == gated
    assert tuned.nearest(1e-3).up.tokens == 80
    assert tuned.nearest(1e5).up.tokens >= 128


def test_the_table_survives_a_rewrite(tmp_path):
    write_table(read_table(), tmp_path / "table.json")
    assert read_table(tmp_path / "table.json") == read_table()
