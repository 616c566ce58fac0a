import os
import subprocess
import sys
import time

import psutil

from serving.engine.processes import ProcessGroup
from testkit.terminal import survivors
from testkit.waiting import eventually

# Like a loading engine, the group's leader ignores SIGTERM and has a worker.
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
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    left = survivors(descendants, timeout=60)
    for process in left:
        process.kill()
    assert len(descendants) >= 2
    assert left == []


def test_a_zombie_is_waited_for_only_while_it_has_a_running_thread(tmp_path):
    code = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[600]).start(); "
    code += "ctypes.CDLL(None).pthread_exit(None)"

    def seconds_waited(timeout):
        start = time.monotonic()
        group.wait_for_group_exit(timeout)
        return time.monotonic() - start

    with ProcessGroup([sys.executable, "-c", code], os.environ, tmp_path / "log") as group:
        process = psutil.Process(group.pid)
        eventually(lambda: process.status() == psutil.STATUS_ZOMBIE, "its main thread's exit", 30, 0.02)
        assert seconds_waited(0.5) >= 0.5
        process.kill()
        assert seconds_waited(20) < 20
