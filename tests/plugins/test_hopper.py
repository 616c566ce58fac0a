import json
import subprocess
from pathlib import Path


def test_the_layout_loses_no_weight_and_the_kernels_compile(patched_python):
    command = [patched_python, "-m", "tests.plugins.hopper_on_cpu"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert json.loads(printed.splitlines()[-1]) == {"wrong weights": 0, "formats": ["ELF"] * 6}
