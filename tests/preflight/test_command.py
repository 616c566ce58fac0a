"""`patchbay check` as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from serving.preflight.report import Finding, Report
from serving.preflight.terminal import render
from testkit.checkpoints.formats import MODELOPT_NVFP4
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import quantized_qwen3_moe, qwen3_moe


def patchbay_check(*arguments, **env):
    command = [sys.executable, "-m", "serving.cli", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)


def test_exit_codes_follow_the_verdict(tmp_path):
    folder = write_checkpoint(tmp_path, *qwen3_moe())
    next(folder.glob("*.safetensors")).unlink()
    failed = patchbay_check(folder, "--gpu", "b200", "--json")
    report = json.loads(failed.stdout)
    assert (failed.returncode, report["verdict"], report["weights_gib_per_gpu"]) == (1, "fail", None)
    assert report["findings"][0]["kind"] == "shard"

    unknown = patchbay_check("org/model", "--gpu", "b200", HF_HUB_OFFLINE="1")
    assert unknown.returncode == 3 and "Could not tell" in unknown.stdout


def test_recipe_that_does_not_support_the_gpu():
    result = patchbay_check("glm-5.3", "--gpu", "rtx5090")
    assert result.returncode == 1 and "does not run on rtx5090" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("gemma4 --gpu h200", "Did you mean 'gemma-4'?"), ("gemma-4 --gpu h200 --without flashinfr", "'flashinfer'?")],
)
def test_usage_errors(arguments, message):
    result = patchbay_check(*arguments.split())
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_text_report_escapes_control_characters():
    finding = Finding(kind="shape", message="bad\x1b[2J.weight", remedy="")
    assert "\x1b" not in render(Report(checkpoint="model", gpu="h200", findings=[finding]))


@pytest.mark.slow
def test_in_an_image_stock_is_the_engine_with_its_patches_undone(tmp_path, patched_python):
    """With no compiler on the path, and nowhere to install a stock engine."""
    folder = write_checkpoint(tmp_path / "model", *quantized_qwen3_moe(MODELOPT_NVFP4))
    image = {"PATCHBAY_ENGINE_PYTHON": str(patched_python), "PATCHBAY_HOME": "/proc/none", "PATH": str(tmp_path)}
    result = patchbay_check(
        folder, "--gpu", "b200", "--stock", "--json", VLLM_FLASHINFER_MOE_BACKEND="throughput", **image
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"]) == (0, "pass")
    assert report["backends"]["experts"] == ["FLASHINFER_TRTLLM"]
    assert {finding["patch"] for finding in report["findings"]} == {"nvfp4-moe-backend-variables"}
