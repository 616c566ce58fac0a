"""The fused layers against vLLM's own, on each pin, with PyTorch for their kernels. tests/gpu runs the real ones."""

import pytest

from serving.environments.builder import engine_python
from tests.in_engine.case_runner import TEXT_PINS, run_cases


@pytest.fixture(scope="module", params=TEXT_PINS)
def seen(request):
    cases = ("differences", "refusals", "steps_taken", "compiled")
    return run_cases(engine_python("text", vllm=request.param), "tests.plugins.fused_model_cases", *cases)


@pytest.mark.parametrize(
    ("model", "limit"), [("Qwen", 0.02), ("Qwen with M-RoPE", 0.02), ("Gemma", 0.03), ("Gemma with an FP8 cache", 0.1)]
)
def test_a_prompt_and_the_next_token_come_out_as_from_vllms_own_layers(seen, model, limit):
    assert seen["differences"][model]["calls"] == [4, 2], "two layers in two steps, of which one decodes"
    assert max(seen["differences"][model]["errors"]) < limit


def test_piecewise_graphs_and_the_warm_ups_before_a_capture_stay_with_the_compiled_model(seen):
    assert seen["steps_taken"] == {"NONE": [False, True], "PIECEWISE": [False, False], "FULL": [True, True]}


def test_a_model_that_is_not_covered_keeps_vllms_layers_and_the_log_says_why(seen):
    cases = dict(seen["refusals"])
    assert cases.pop("NVFP4 attention") == [True, ["Decoder layers run on Patchbay's fused Hopper kernels."]]
    assert cases.pop("switched off") == [False, []]
    for reason, (fused, (line,)) in cases.items():
        assert not fused
        assert reason in line


def test_the_kernels_compile(seen):
    kernels = ("plan", "attend", "merge", "unquantized", "gate", "norms", "heads")
    assert seen["compiled"] == dict.fromkeys(kernels, "ELF")
