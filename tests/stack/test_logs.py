"""Logging under rotation, deletion, and full or blocked disks."""

import contextlib
import functools
import os
import random
import shutil
import sys
import threading

import pytest

from serving.stack import log_files, output
from serving.stack.log_files import LogFile
from serving.stack.logged_process import LoggedProcess
from serving.stack.output import BackgroundWriter
from testkit import waiting

eventually = functools.partial(waiting.eventually, timeout=30, pause=0.005)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(output, "_RETRY_SECONDS", 0.01)


def append(path, data):
    with contextlib.closing(LogFile(path)) as log:
        log.write(data)


def test_a_log_is_appended_to_and_rotated_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 100)
    lines = [b"%09d\n" % number for number in range(75)]
    for line in lines:
        append(tmp_path / "a.log", line)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files] == ["a.log.4", "a.log.3", "a.log.2", "a.log.1", "a.log"]
    assert b"".join(file.read_bytes() for file in files) == b"".join(lines[30:])
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def rotate_and_create(path):
    path.rename(path.with_suffix(".old"))
    path.touch(0o644)


@pytest.mark.parametrize(
    "change",
    [rotate_and_create, os.unlink, lambda path: os.truncate(path, 0), lambda path: shutil.rmtree(path.parent)],
    ids=["rotated", "removed", "truncated", "folder removed"],
)
def test_a_log_follows_its_path(tmp_path, change):
    with contextlib.closing(LogFile(path := tmp_path / "run" / "a.log")) as log:
        log.write(b"before\n")
        eventually(lambda: path.exists() and path.read_bytes(), "the first line")
        change(path)
        log.write(b"after\n")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"after\n", 0o600)


@pytest.mark.parametrize("block", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("/dev/full")])
def test_lines_wait_for_a_log_that_cannot_be_written_and_one_warning_says_so(tmp_path, monkeypatch, block):
    monkeypatch.setattr(log_files, "warn", (warnings := []).append)
    block(path := tmp_path / "a.log")
    with contextlib.closing(LogFile(path)) as log:
        log.write(b"one\n")
        eventually(lambda: warnings, "the warning")
        log.write(b"two\n")
        path.rename(tmp_path / "away")
    assert path.read_bytes() == b"one\ntwo\n"
    assert [f"Cannot write {path}" in each for each in warnings] == [True]


@pytest.mark.parametrize("seed", range(3))
def test_short_writes_and_errors_lose_and_repeat_nothing(seed):
    draw, written = random.Random(seed), bytearray()
    data = draw.randbytes(2000)

    def sink(pending):
        if draw.random() < 0.2:
            raise OSError
        written.extend(part := pending[: draw.randrange(300)])
        return len(part)

    with contextlib.closing(BackgroundWriter(sink)) as writer:
        for start in range(0, len(data), 50):
            writer.write(data[start : start + 50])
        eventually(lambda: len(written) >= len(data), "all of it")
    assert written == data


def test_a_blocked_log_stalls_no_process_and_takes_bounded_memory(tmp_path, monkeypatch):
    unblocked, sizes = threading.Event(), []
    monkeypatch.setattr(
        log_files, "_write", lambda _, data, __: unblocked.wait() and (sizes.append(len(data)) or sizes[-1])
    )
    command = [sys.executable, "-c", r"import os; os.write(1, b'\xff' * 2**25 + b'\nthe end')"]
    with contextlib.closing(LogFile(tmp_path / "a.log")) as log:
        with LoggedProcess(command, os.environ, log) as process:
            assert process.wait(60) == 0
        unblocked.set()
    assert process.log_lines()[-1] == "the end"
    assert 0 < sum(sizes) <= output.MAX_PENDING_BYTES


def test_a_spare_writes_to_the_log_only_once_it_is_activated(tmp_path):
    with (
        contextlib.closing(LogFile(path := tmp_path / "a.log")) as log,
        LoggedProcess(["sh", "-c", "echo spare; sleep 600"], os.environ, log, standby=True) as process,
    ):
        eventually(process.log_lines, "its output")
        log.write(b"serving\n")
        process.start_logging()
    assert path.read_bytes() == b"serving\nspare\n"


def test_a_process_starts_after_the_working_folder_is_removed(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    command = [sys.executable, "-c", "import os; os.getcwd()"]
    with contextlib.closing(LogFile(tmp_path / "a.log")) as log, LoggedProcess(command, os.environ, log) as process:
        assert process.wait(60) == 0
