"""A child process that logs through a pipe, so that neither a full disk nor log rotation affects it."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from serving.engine.processes import TAIL_BYTES, ProcessGroup
from serving.stack.log_files import LogFile

MAX_BUFFERED_BYTES = 2**20
_READ_BYTES = 2**16
_EOF_SECONDS = 1


def _ensure_working_directory() -> None:
    """Change to / if the working directory was removed, because vLLM cannot start its workers there."""
    try:
        Path.cwd()
    except FileNotFoundError:
        os.chdir("/")


class LoggedProcess(ProcessGroup):
    """With `standby`, output is buffered and reaches the log only after `start_logging`."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: LogFile,
        descriptors: Sequence[int] = (),
        *,
        standby: bool = False,
    ) -> None:
        self._file, self._standby = log, standby
        self._recent, self._unlogged = bytearray(), bytearray()
        self._lock = threading.Lock()
        _ensure_working_directory()
        super().__init__(command, environment, log.path, descriptors)

    def _open_output(self) -> BinaryIO:
        read_end, write_end = os.pipe()
        # A larger pipe buffers its output while `up` is suspended. The user's pipe quota may not allow one.
        with contextlib.suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, MAX_BUFFERED_BYTES)
        self._reader = threading.Thread(target=self._read, args=(read_end,), daemon=True)
        try:
            self._reader.start()
        except RuntimeError:
            os.close(read_end)
            os.close(write_end)
            raise
        return os.fdopen(write_end, "wb")

    def _read(self, pipe: int) -> None:
        while data := os.read(pipe, _READ_BYTES):
            with self._lock:
                for buffer in (self._recent, self._unlogged):
                    buffer.extend(data)
                    del buffer[:-MAX_BUFFERED_BYTES]
                self._log_whole_lines()
        os.close(pipe)
        with self._lock:
            if self._unlogged and not self._standby:
                self._file.write(bytes(self._unlogged) + b"\n")

    def _log_whole_lines(self) -> None:
        """Write only complete lines, so that rotation splits none. Progress bars end lines with a carriage return."""
        if self._standby:
            return
        end = max(self._unlogged.rfind(b"\n"), self._unlogged.rfind(b"\r")) + 1
        if len(self._unlogged) - end >= _READ_BYTES:
            end = len(self._unlogged)
        self._file.write(bytes(self._unlogged[:end]))
        del self._unlogged[:end]

    def start_logging(self) -> None:
        with self._lock:
            self._standby = False
            self._log_whole_lines()

    def kill(self) -> None:
        super().kill()
        # A child that has left the group may hold the pipe open.
        self._reader.join(_EOF_SECONDS)

    def recent_output(self) -> bytes:
        with self._lock:
            return bytes(self._recent)

    def _tail(self) -> bytes:
        with self._lock:
            return bytes(self._recent[-TAIL_BYTES:])
