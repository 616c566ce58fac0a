"""Activating a spare, and waiting for the processes that it replaces."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import pytest

from serving.engine.processes import ProcessGroup
from serving.stack.log_files import LogFile
from serving.stack.spare import Spare
from testkit.waiting import eventually

# Freeing this much memory delays the process's exit.
HEAVY = "import os, time; held = b'x' * 2**29; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.mark.parametrize(("written", "is_activated"), [("config.json", False), ("README.md", True)])
def test_a_spare_is_discarded_if_the_checkpoints_config_changed(tmp_path, written, is_activated):
    (tmp_path / "config.json").write_text("{}")
    with contextlib.closing(LogFile(tmp_path / "engine.log")) as log:
        spare = Spare(["sleep", "600"], os.environ, log, str(tmp_path))
        (tmp_path / written).write_text('{"rope_theta": 1}')
        if process := spare.activate():
            process.kill()
    assert bool(process) == is_activated


def test_a_killed_engines_worker_is_waited_for(tmp_path):
    command = ["/bin/sh", "-c", '"$0" -c "$1" & wait', sys.executable, HEAVY]
    with ProcessGroup(command, os.environ, tmp_path / "engine.log") as group:
        eventually(group.log_lines, "the worker")
        worker = psutil.Process(int(group.log_lines()[0]))
    group.wait_for_group_exit(60)
    assert not Path(f"/proc/{worker.pid}").exists() or worker.status() == psutil.STATUS_ZOMBIE
