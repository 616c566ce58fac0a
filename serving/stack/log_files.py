"""Log files in a run's folder. Only their owner can read them, and `up` keeps serving if they cannot be written."""

import os
import stat
from logging.handlers import RotatingFileHandler
from pathlib import Path

from serving.stack.output import BackgroundWriter, warn

MAX_LOG_BYTES = 64 * 2**20
MAX_ROTATED_LOGS = 4


def _write(path: Path, data: bytes, flags: int) -> int:
    """Open the file for this write only, so that it may be renamed, truncated or removed between writes."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | flags, 0o600)
    try:
        # logrotate or an older release may have created it world-readable.
        if stat.S_ISREG(mode := os.fstat(descriptor).st_mode) and mode & 0o077:
            os.fchmod(descriptor, 0o600)
        return os.write(descriptor, data)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes) -> int:
    return _write(path, data, os.O_TRUNC)


def warn_unwritable(path: Path, error: OSError) -> None:
    warn(f"Cannot write {path}: {error.strerror}. Serving continues without it.")


class LogFile(BackgroundWriter):
    """An append-only log that is rotated to NAME.1, NAME.2 and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rotator = RotatingFileHandler(path, backupCount=MAX_ROTATED_LOGS, delay=True)
        super().__init__(self._append, lambda error: warn_unwritable(path, error))

    def _append(self, data: bytes) -> int:
        if self.path.is_file() and self.path.stat().st_size + len(data) > MAX_LOG_BYTES:
            self._rotator.doRollover()
        return _write(self.path, data, os.O_APPEND)
