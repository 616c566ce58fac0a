"""Patchbay's own NVFP4 kernels against float32, as whole layers."""

import json
import subprocess
from pathlib import Path

from tests.gpu.random_stack import needs_hopper

pytestmark = needs_hopper


def test_every_token_of_every_case_is_within_a_hundredth(patched_python):
    command = [patched_python, "-m", "tests.gpu.hopper_cases"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    errors = json.loads(printed.splitlines()[-1])
    print(errors)
    assert errors
    assert {case: error for case, error in errors.items() if not error < 0.01} == {}
