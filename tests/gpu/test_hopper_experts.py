"""Patchbay's own NVFP4 kernels against float32, alone and inside vLLM's layers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from testkit.engines.random_stack import needs_hopper

pytestmark = needs_hopper

# Keyed by a case's prefix. In FP8 the worst token's error exceeds the layer's, most of all in narrow experts.
LIMITS = {"fp8": 0.07, "fp8's worst token": 0.25}
BF16_LIMIT = 0.01
ROOT = Path(__file__).parents[2]
KERNELS = f"^({'|'.join(path.stem for path in (ROOT / 'serving/plugins/hopper/cuda').glob('*/*.cu'))})"


def run_cases(command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout.splitlines()


def printed_json(printed):
    return json.loads(next(line for line in printed if line.startswith("{")))


def assert_within_limits(printed, *, has_fp8=True):
    errors = printed_json(printed)
    print(errors)
    wrong = {case: error for case, error in errors.items() if not error < LIMITS.get(case.split(":")[0], BF16_LIMIT)}
    assert wrong == {}
    rounded = [error for case, error in errors.items() if case.startswith("fp8:") and "no expert" not in case]
    assert bool(rounded) == has_fp8
    assert all(error > BF16_LIMIT for error in rounded), "the FP8 path was taken"


@pytest.mark.parametrize("cases", ["kernel_cases", "vllm_layer_cases", "fused_layer_cases"])
def test_every_case_is_within_its_limit(patched_python, cases):
    assert_within_limits(run_cases([patched_python, "-m", f"tests.gpu.{cases}"]), has_fp8=cases != "fused_layer_cases")


def test_outliers_cost_fp8_prefill_no_more_than_its_rounding(patched_python):
    cases = printed_json(run_cases([patched_python, "-m", "tests.gpu.outlier_cases"]))
    failures = []
    for case, seen in cases.items():
        print(case, {name: round(value, 4) for name, value in seen.items()})
        # The simulation rounds the same values, so only the order and precision of the sums differ.
        limit = 1.2 * seen["simulated"]
        checks = {
            "ran in FP8": seen["error"] > BF16_LIMIT,
            "is as simulated": seen["error"] < limit and seen["worst"] < 1.5 * seen["simulated worst"],
            "is at most twice that without outliers": seen["error"] < 2 * LIMITS["fp8"],
            "would detect the control": seen["control"] > 2 * limit,
        }
        failures += [(case, check) for check, holds in checks.items() if not holds]
    assert len(cases) == 8
    assert failures == []


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_no_shipped_tiling_accesses_memory_out_of_bounds(patched_python):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--report-api-errors=no",
        "--kernel-name",
        f"regex={KERNELS}",
    ]
    # Without torch's allocator, each tensor has bounds of its own.
    command = [*sanitizer, patched_python, "-m", "tests.gpu.sanitizer_cases"]
    printed = run_cases(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ERROR SUMMARY: 0 errors" in printed[-1]
    assert_within_limits(printed)
