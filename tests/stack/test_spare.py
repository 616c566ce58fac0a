"""A spare, and the processes whose place it takes."""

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

# Giving this back takes a moment.
HEAVY = "import os, time; held = b'x' * 2**29; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.mark.parametrize(("written", "is_taken"), [("config.json", False), ("README.md", True)])
def test_a_spare_is_not_taken_once_its_folder_has_another_config(tmp_path, written, is_taken):
    (tmp_path / "config.json").write_text("{}")
    with contextlib.closing(LogFile(tmp_path / "engine.log")) as log:
        spare = Spare(["sleep", "600"], os.environ, log, str(tmp_path))
        (tmp_path / written).write_text('{"rope_theta": 1}')
        if process := spare.take():
            process.kill()
    assert bool(process) == is_taken


def test_a_killed_engines_worker_is_waited_for(tmp_path):
    command = ["/bin/sh", "-c", '"$0" -c "$1" & wait', sys.executable, HEAVY]
    with ProcessGroup(command, os.environ, tmp_path / "engine.log") as group:
        eventually(group.log_lines, "the worker")
        worker = psutil.Process(int(group.log_lines()[0]))
    group.wait_for_group_exit(60)
    assert not Path(f"/proc/{worker.pid}").exists() or worker.status() == psutil.STATUS_ZOMBIE
