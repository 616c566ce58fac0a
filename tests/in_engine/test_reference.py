"""The streamed reference model, on a small checkpoint of each family and format."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.slow

WEIGHTS_ONLY = ("gemma-bf16", "gemma-w4a16", "llama-bf16", "llama-int4")
# GLM's indexer is in FP8 whatever its weights are.
FP8 = ("llama-fp8", "glm-block-fp8", "glm-bf16", "nemotron-fp8", "qwen36-mixed")
NVFP4 = ("gemma-nvfp4", "llama-nvfp4", "glm-nvfp4", "nemotron-nvfp4", "omni-nvfp4")


@pytest.fixture(scope="module")
def found(patched_python, tmp_path_factory, pytestconfig):
    command = [patched_python, "-m", "tests.in_engine.reference_cases", tmp_path_factory.mktemp("families")]
    return json.loads(subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", WEIGHTS_ONLY + FP8 + NVFP4)
def test_it_matches_the_full_model_and_simulates_each_gpus_rounding(found, case):
    errors = found[case]
    assert errors["peak"] > 0.2, "flat distributions would hide a fault"
    assert errors["exact"] < 1e-4 < errors["cpu"] < errors["fp8-cache"]
    assert errors["hopper"] > 1.5 * errors["cpu"] if case in FP8 else errors["hopper"] == errors["cpu"]
    assert errors["blackwell"] > 1.5 * errors["hopper"] if case in NVFP4 else errors["blackwell"] == errors["hopper"]


@pytest.mark.parametrize("case", WEIGHTS_ONLY + FP8 + NVFP4)
def test_fp8_prefill_adds_noise_only_to_nvfp4_checkpoints(found, case):
    errors = found[case]
    off, on = errors["hopper"], errors["hopper, FP8 prefill"]
    assert errors["has_nvfp4"] == (case in (*NVFP4, "gemma-w4a16", "qwen36-mixed"))
    factor = 1.05 if case in FP8 else 1.2  # FP8 layers already have most of that noise
    assert on > factor * off if errors["has_nvfp4"] else on == off
    assert on < errors["blackwell"] or case not in NVFP4


@pytest.mark.parametrize(
    ("corruption", "message"),
    [
        ("zero point", "comes with 'weight_zero_point'"),
        ("no scale", "has no scale"),
        ("no weight", "has no tensor for"),
        ("eight bits", "is [256, 512], and must be [256, 256]"),
    ],
)
def test_an_unsupported_weight_is_rejected_by_name(found, corruption, message):
    assert message in found[corruption]
    assert "shared_expert.up_proj" in found[corruption]


def test_it_does_not_import_vllm(found):
    assert found["vllm"] == []
