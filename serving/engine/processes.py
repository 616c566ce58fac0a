"""Child processes that end with their parent and take their own children with them."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from serving.errors import EngineError

_PR_SET_PDEATHSIG = 1
_TAIL_BYTES = 64 * 1024
# Its input closes when we die, however that happens. A loading engine ignores SIGTERM, and its workers get none.
_UNDERTAKER = 'read _; for _ in 1 2 3 4 5; do sleep 1; kill -s 0 -- "-$1" || exit; done; kill -s KILL -- "-$1"'
_libc = ctypes.CDLL(None)


def interpreter_environment(python: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """As if the interpreter's environment were activated: kernel compilers look for ninja on the PATH."""
    return {**environment, "PATH": os.pathsep.join([str(python.parent), environment.get("PATH", os.defpath)])}


def _end_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _runs_in(group: int, stat: Path) -> bool:
    try:
        fields = stat.read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    # A process is called a zombie once its first thread has ended, and holds its files until the last has.
    return bool(fields) and int(fields[2]) == group and (fields[0] != b"Z" or int(fields[17]) > 1)


class ProcessGroup:
    """A command in a session of its own, writing to a log file. Leaving the `with` block kills what remains."""

    def __init__(
        self, command: Sequence[str | Path], environment: Mapping[str, str], log: Path, descriptors: Sequence[int] = ()
    ) -> None:
        self.log = log
        self._killed = False
        with log.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=_end_with_parent,
                    pass_fds=descriptors,
                )
            except OSError as error:
                raise EngineError(f"Cannot run {command[0]}: {error.strerror}.") from None
        self._undertaker = subprocess.Popen(
            ["/bin/sh", "-c", _UNDERTAKER, "undertaker", str(self.pid)],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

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

    def ask_to_stop(self) -> None:
        """Signal the leader alone, so that it can finish its requests before it stops its workers."""
        self._process.terminate()

    def kill(self) -> None:
        # Only once: afterwards the id may belong to someone else.
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with self._undertaker:
                self._undertaker.kill()
            self._process.wait()

    def wait_for_the_rest(self, timeout: float) -> None:
        """After `kill`. A process takes a while to give back a GPU's memory."""
        deadline, rest = time.monotonic() + timeout, [each / "stat" for each in Path("/proc").glob("[0-9]*")]
        while (rest := [stat for stat in rest if _runs_in(self.pid, stat)]) and time.monotonic() < deadline:
            time.sleep(0.02)

    def move_log(self, target: Path) -> None:
        self.log = self.log.replace(target)

    def log_lines(self) -> list[str]:
        """The last lines of the log, as far back as a failure's cause is likely to be."""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()

    def log_tail(self, lines: int = 25) -> str:
        return "\n".join(self.log_lines()[-lines:])

    @staticmethod
    def describe_exit(status: int) -> str:
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL, often for lack of memory)"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
