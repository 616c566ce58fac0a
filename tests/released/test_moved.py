"""The ways in which a program can reach a name that has moved."""

import subprocess
import sys

import pytest

from serving.moved import MOVED
from tests.released.surface import RELEASES


@pytest.mark.parametrize(
    "program",
    [
        "import serving.engine.store, serving.environments.store as now; assert serving.engine.store is now",
        "from serving.engine import store; assert store.__spec__.name == 'serving.environments.store'",
        "from serving.engine.diffs import *; parse_diff",
        "from serving.gateway.config import *; GatewayConfig",
        "from serving.gateway.fleet import Fleet, pool; assert pool.Pool and Fleet",
        "import pickle; assert pickle.loads(b'cserving.gateway.fleet\\nFleet\\n.').__name__ == 'Fleet'",
        "import serving.gateway.relay as old; assert not hasattr(old, 'Absent')",
        "import importlib.util; assert importlib.util.find_spec('serving.engine.absent') is None",
    ],
)
def test_a_released_program_runs_without_a_warning(program):
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_table_has_only_modules_that_a_release_had():
    released = {line for release in RELEASES for line in (release / "python.txt").read_text().splitlines()}
    assert {name.partition(":")[0] for name in MOVED} <= released
