"""The metering plugin in the omni engine, whose stages need a GPU."""

import json
import os
import subprocess

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe

pytestmark = pytest.mark.slow


def test_the_thinker_is_counted_limited_and_scoped(patched_omni_python, pytestconfig):
    on_the_cpu = dict(plan_launch(load_recipe("demo"), find_gpu("cpu")).env)
    result = subprocess.run(
        [patched_omni_python, "-m", "tests.plugins.omni_metering_in_engine"],
        input=json.dumps(plan_launch(load_recipe("qwen3-omni"), find_gpu("h200")).arguments),
        env=os.environ | on_the_cpu | {"VLLM_API_KEY": "secret"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "whole": [200, "10,20,0"],
        "capped": [200, "10,5,0"],
        "too long": [429, "0,0,0"],
        "unfinished": [200, "10,3,0"],
        "aborted": [["unfinished"]],
        "salts": 2,
        "no key": 401,
    }
