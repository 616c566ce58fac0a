import subprocess
import sys

import psutil

from testkit.terminal import survivors

# As a loading engine, it ignores SIGTERM and has a worker.
PARENT = """
import os, pathlib, sys, time
from serving.engine.processes import ProcessGroup
log = pathlib.Path(sys.argv[1])
with ProcessGroup(["sh", "-c", "trap '' TERM; sleep 600 & echo loading; wait"], os.environ, log) as group:
    while not group.log_lines():
        time.sleep(0.01)
    print(flush=True)
    time.sleep(600)
"""


def test_a_group_that_ignores_sigterm_ends_when_its_parent_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path / "log"], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    left = survivors(family, timeout=60)
    for process in left:
        process.kill()
    assert len(family) >= 2
    assert left == []
