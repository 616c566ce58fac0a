import json
import subprocess
from pathlib import Path

import pytest


@pytest.mark.slow
def test_only_the_graphs_for_prompts_are_fewer_and_only_where_nobody_chose_them(patched_python):
    command = [patched_python, "-m", "tests.stack.graph_sizes"]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    before, after = json.loads(said.splitlines()[-1])
    assert {name for name in before if before[name] != after[name]} == {"default", "few requests"}
    assert [len(each["default"][0]) for each in (before, after)] == [51, 23]
    for name, (prompts, decoding) in before.items():
        assert (max(after[name][0]), after[name][1]) == (max(prompts), decoding)
