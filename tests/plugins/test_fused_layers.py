"""The fused layers against vLLM's own, on each pin, with emulated kernels. tests/gpu runs the real ones."""

import pytest

from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python
from testkit.engines.random_stack import FUSED_DRAFT, FUSED_LAYERS, FUSED_MOE
from tests.in_engine.case_runner import TEXT_PINS, run_cases


def rejection(layers, feature):
    return f"{layers} stay on vLLM's implementation: Patchbay's fused layers do not support {feature}."


@pytest.fixture(scope="module", params=TEXT_PINS)
def seen(request):
    cases = ("two_ranks", "differences", "rejections", "steps_taken", "mixed_warm_ups", "compiled")
    if request.param != current_pin().omni_vllm:
        cases += tuple(
            f"tests.plugins.fused_module_cases:{name}" for name in ("glm", "qwen3_next_block", "gemma_draft")
        )
    return run_cases(engine_python("text", vllm=request.param), "tests.plugins.fused_model_cases", *cases)


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        ("Qwen", 0.02),
        ("Qwen with M-RoPE", 0.02),
        ("the talker", 0.02),
        ("Llama", 0.02),
        ("Llama with a dense layer", 0.02),
        ("Gemma", 0.03),
        ("Gemma with an FP8 cache", 0.1),
    ],
)
def test_prefill_and_decode_match_vllms_own_layers(seen, model, limit):
    assert seen["differences"][model]["calls"] == [4, 2], "two layers in two steps, of which one decodes"
    assert all(error < limit for error in seen["differences"][model]["errors"])
    assert seen["differences"][model]["log"] == [FUSED_LAYERS]
    assert seen["differences"][model]["BF16 expert calls"] == (2 if model == "the talker" else 0)


def test_piecewise_graphs_and_the_warm_ups_before_a_capture_stay_with_the_compiled_model(seen):
    by_mode = {"NONE": [False, True], "PIECEWISE": [False, False], "FULL": [True, True]}
    assert seen["steps_taken"] == by_mode | {"NONE in a capture": True, "nothing compiled": True}


@pytest.mark.parametrize(
    ("model", "limit", "reason"),
    [
        ("mixed Qwen", 0.02, "a layer without NVFP4 experts on the Hopper kernels"),
        ("mixed Gemma", 0.06, "a scaling factor on the experts' output"),
    ],
)
def test_an_unsupported_layer_runs_on_vllms_implementation_between_fused_ones(seen, model, limit, reason):
    result = seen["differences"][model]
    assert result["calls"] == [6, 3], "three layers in two steps, of which one decodes"
    assert all(error < limit for error in result["errors"])
    assert result["log"] == [
        rejection("Decoder layers [1]", reason),
        "3 of 4 decoder layers run on Patchbay's fused Hopper kernels.",
    ]


def test_a_mixed_model_warms_up_its_uncompiled_layers_once_per_batch_size(seen):
    assert seen["mixed_warm_ups"] == [[3, 0], [0, 0]]


def test_an_unsupported_model_keeps_vllms_layers_and_the_log_says_why(seen):
    cases = dict(seen["rejections"])
    assert (
        cases.pop("NVFP4 attention") == cases.pop("NVFP4 attention from compressed-tensors") == [True, [FUSED_LAYERS]]
    )
    assert cases.pop("disabled") == cases.pop("layers in a dict") == [False, []]
    assert cases.pop("half dense") == [
        False,
        [
            rejection("Decoder layers [0, 2]", "a layer without NVFP4 experts on the Hopper kernels"),
            rejection("All decoder layers", "a model with 2 of 4 layers unfused"),
        ],
    ]
    for reason, (fused, (line,)) in cases.items():
        assert not fused
        assert reason in line


@pytest.mark.parametrize(
    "model", ["Qwen", "Qwen with expert parallelism", "Gemma", "Llama, through vLLM's fused all-reduce"]
)
def test_two_ranks_match_vllms_layers_and_only_with_every_all_reduce(seen, model):
    first, second = seen["two_ranks"]
    assert isinstance(first, dict) and isinstance(second, dict), (first, second)
    for rank in (first[model], second[model]):
        assert all(error < 0.03 for error in rank["errors"])
        assert all(error > 0.1 for error in rank["without all-reduces"])
        assert rank["calls"] == 4, "two layers in two steps"


on_the_text_pin = pytest.mark.parametrize("seen", [current_pin().vllm_for("text")], indirect=True)


@on_the_text_pin
def test_glm_verifies_draft_tokens_as_vllms_layers_do(seen):
    assert 0 < seen["glm"]["error"] < 0.02
    assert seen["glm"]["warm-up error"] == 0, "a batch size's first step must also warm up vLLM's layers"
    assert seen["glm"]["indexer arguments that differ"] == []
    assert seen["glm"]["calls"] == 4, "both layers in both steps, and neither in a piecewise graph nor in a prefill"
    assert seen["glm"]["log"] == [FUSED_LAYERS]


@on_the_text_pin
def test_a_gated_shared_expert_matches_vllms_block(seen):
    assert all(error < 0.02 for error in seen["qwen3_next_block"]["errors"].values())
    assert seen["qwen3_next_block"]["log"] == FUSED_MOE


@on_the_text_pin
def test_gemmas_draft_matches_vllms_layers_and_packs_a_requests_tokens_only_in_a_graph(seen):
    steps = [seen["gemma_draft"][f"{capturing=}"] for capturing in (False, True)]
    assert all(step["error"] < 0.03 for step in steps)
    assert [step["packs"] for step in steps] == [[], [4, 2]]
    assert seen["gemma_draft"]["log"] == [FUSED_DRAFT]


def test_the_kernels_compile(seen):
    kernels = ("split_kv_plan", "decode_attention", "split_kv_combine", "qk_norm_rope_cache")
    kernels += ("bf16_gemv", "act_and_mul", "add_rms_norm", "add_shared_expert")
    kernels += ("sparse_mla", "batched_gemv", "router_topk", "router_select")
    assert seen["compiled"] == dict.fromkeys(kernels, "ELF")
