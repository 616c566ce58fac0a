"""The patches' effects besides fixing their bugs: their error messages, and no change to unaffected models."""

import pytest

from tests.in_engine.case_runner import run_cases

pytestmark = pytest.mark.slow

CASES = "tests.in_engine.patch_cases"


@pytest.fixture(scope="module")
def patched(patched_python):
    cases = ("prepared_weights", "nan_scales", "flashinfer_required_on_hopper", "odd_scales_at_an_uneven_split")
    return run_cases(patched_python, CASES, *cases, "backend_probe_without_flashinfer")


def test_unaffected_layers_are_prepared_bit_for_bit_as_on_stock(patched, stock_python):
    stock = run_cases(stock_python, CASES, "prepared_weights")["prepared_weights"]
    assert stock
    assert patched["prepared_weights"] == stock


def test_nan_scales_over_zeros_leave_the_other_blocks_alone(patched):
    # Each other block has a scale of 1, and eight weights of 0.5.
    other_blocks = 256 * 8 - 3
    assert patched["nan_scales"]["zeros"] == {"engine": other_blocks, "reference": 4 * other_blocks}


@pytest.mark.parametrize("case", ["one low code", "one high code"])
def test_a_nan_scale_on_a_nonzero_block_is_rejected_by_the_engine_and_the_reference(patched, case):
    errors = patched["nan_scales"][case]
    assert "mlp.experts.w2_weight_scale is NaN for 1 of" in errors["engine"]
    assert "down_proj has NaN block scales" in errors["reference"]
    assert all("export it again" in error for error in errors.values())


def test_requiring_flashinfer_on_hopper_fails_clearly_except_for_weight_only_experts(patched):
    outcomes = patched["flashinfer_required_on_hopper"]
    assert "VLLM_USE_FLASHINFER_MOE_FP4=1 requires" in outcomes["NVFP4"]
    assert outcomes["W4A16_NVFP4"] == "HUMMING"


def test_a_missing_flashinfer_is_not_mistaken_for_ignored_variables(patched):
    assert patched["backend_probe_without_flashinfer"] == "needs flashinfer"


def test_a_tensor_that_cannot_be_split_into_whole_blocks_is_rejected(patched):
    assert "--enable-expert-parallel" in patched["odd_scales_at_an_uneven_split"]
