"""What the starter changes inside vLLM. Each shortcut does nothing once vLLM has renamed its part, so these tell."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(patched_python):
    command = [patched_python, "-m", "tests.stack.shortcut_cases"]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    return json.loads(said.splitlines()[-1])


def test_only_gates_that_can_call_the_kernels_have_them_built(found):
    assert found["gates"] == [["bfloat16", "float32"], ["float32"]]


def test_only_the_graphs_for_prompts_are_fewer_and_only_where_nobody_chose_them(found):
    before, after = found["sizes"]
    assert {name for name in before if before[name] != after[name]} == {"default", "few requests"}
    assert [len(each["default"][0]) for each in (before, after)] == [51, 23]
    for name, (prompts, decoding) in before.items():
        assert (max(after[name][0]), after[name][1]) == (max(prompts), decoding)
