"""Process groups that are killed as a whole, including when their parent dies."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Self

import psutil

from serving.errors import EngineError

_PR_SET_PDEATHSIG = 1
TAIL_BYTES = 64 * 1024
_KILL_SECONDS = 10
_GATEWAY_SECRETS = ("PATCHBAY_API_KEYS", "PATCHBAY_STORE")
# The watchdog's stdin closes when this process dies, for any reason. It then kills the group, because a loading engine
# ignores SIGTERM and its workers receive none.
_WATCHDOG = 'read _; for _ in 1 2 3 4 5; do sleep 1; kill -s 0 -- "-$1" || exit; done; kill -s KILL -- "-$1"'
_libc = ctypes.CDLL(None)


class SpawnError(EngineError):
    """A process could not be started."""


def interpreter_environment(python: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Remove the gateway's secrets, and put the interpreter's folder on PATH, where kernel compilers look for ninja."""
    kept = {name: value for name, value in environment.items() if not name.startswith(_GATEWAY_SECRETS)}
    return kept | {"PATH": os.pathsep.join([str(python.parent), environment.get("PATH", os.defpath)])}


def _end_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _is_running_in_group(pid: int, group: int) -> bool:
    try:
        if os.getpgid(pid) != group:
            return False
        process = psutil.Process(pid)
        # A process shows as a zombie once its main thread exits, but holds its files until its last thread does.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (OSError, psutil.Error):
        return False


class ProcessGroup:
    """Runs a command in its own session, logging to a file. Leaving the `with` block kills the group."""

    def __init__(
        self, command: Sequence[str | Path], environment: Mapping[str, str], log: Path, descriptors: Sequence[int] = ()
    ) -> None:
        self.log = log
        self._killed = False
        with self._open_output() as output:
            try:
                self._spawn(command, environment, output, descriptors)
            except OSError as error:
                raise SpawnError(f"Cannot run {command[0]}: {error.strerror}.") from None

    def _open_output(self) -> BinaryIO:
        return self.log.open("wb")

    def _spawn(
        self, command: Sequence[str | Path], environment: Mapping[str, str], output: BinaryIO, inherited: Sequence[int]
    ) -> None:
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_end_with_parent,
            pass_fds=inherited,
        )
        try:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(self.pid)],
                env={"PATH": os.defpath},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            self._kill_group()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def poll(self) -> int | None:
        return self._process.poll()

    def wait(self, timeout: float | None = None) -> int:
        return self._process.wait(timeout)

    def terminate(self) -> None:
        """Send SIGTERM to the leader only, so that it can finish its requests before it stops its workers."""
        self._process.terminate()

    def kill(self) -> None:
        # Only once, because the process id may be reused afterwards.
        if not self._killed:
            self._killed = True
            self._kill_group()
            with self._watchdog:
                self._watchdog.kill()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in a driver or in disk I/O survives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)

    def wait_for_group_exit(self, timeout: float) -> None:
        """Wait, after `kill`, until every process in the group has exited. Releasing GPU memory takes a while."""
        deadline, pids = time.monotonic() + timeout, psutil.pids()
        while (pids := [pid for pid in pids if _is_running_in_group(pid, self.pid)]) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _tail(self) -> bytes:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - TAIL_BYTES))
            return file.read()

    def log_lines(self) -> list[str]:
        """Return the last lines of the log, as far back as the cause of a failure is likely to be."""
        return self._tail().decode(errors="replace").splitlines()

    def log_tail(self, lines: int = 25) -> str:
        return "\n".join(self.log_lines()[-lines:])

    @staticmethod
    def describe_exit(status: int) -> str:
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL, often for lack of memory)"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
