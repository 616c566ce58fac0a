"""Patchbay's own NVFP4 kernels against float32, alone and inside vLLM's layers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.gpu.random_stack import needs_hopper

pytestmark = needs_hopper

# By a case's prefix. In FP8 a single token strays further than its layer, and most in narrow experts.
LIMITS = {"fp8": 0.07, "fp8's worst token": 0.2}
BF16_LIMIT = 0.01
KERNELS = "^(route|combine|matmul|both|few|quantize|choose|dense|norms|heads|plan|attend|merge|unquantized|gate)"


def run_cases(command, **environment):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout.splitlines()


def assert_within_limits(printed, *, has_fp8=True):
    errors = json.loads(next(line for line in printed if line.startswith("{")))
    print(errors)
    wrong = {case: error for case, error in errors.items() if not error < LIMITS.get(case.split(":")[0], BF16_LIMIT)}
    assert wrong == {}
    rounded = [error for case, error in errors.items() if case.startswith("fp8:") and "no expert" not in case]
    assert bool(rounded) == has_fp8
    assert all(error > BF16_LIMIT for error in rounded), "the 8-bit path was taken"


@pytest.mark.parametrize("cases", ["kernel_cases", "hopper_cases", "step_cases"])
def test_every_case_is_within_its_limit(patched_python, cases):
    assert_within_limits(run_cases([patched_python, "-m", f"tests.gpu.{cases}"]), has_fp8=cases != "step_cases")


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_no_shipped_tiling_touches_memory_that_is_not_its_own(patched_python):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--report-api-errors=no",
        "--kernel-name",
        f"regex={KERNELS}",
    ]
    # Without torch's allocator, each tensor has bounds of its own.
    command = [*sanitizer, patched_python, "-m", "tests.gpu.shipped_cases"]
    printed = run_cases(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ERROR SUMMARY: 0 errors" in printed[-1]
    assert_within_limits(printed)
