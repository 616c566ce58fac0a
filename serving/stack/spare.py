"""A warm standby process for an engine's next start.

It has finished its imports and loaded the tokenizer, and uses no GPU memory until it is activated.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from serving.stack.log_files import LogFile
from serving.stack.logged_process import LoggedProcess

_PRELOADED_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")


def _file_versions(checkpoint: str) -> set[tuple[str, int, int]] | None:
    """Return the name, size and ctime of the files that a spare has read. None for a hub id, whose commit is pinned."""
    try:
        files = {file.name: file.stat() for file in Path(checkpoint).iterdir() if file.suffix in _PRELOADED_SUFFIXES}
    except OSError:
        return None
    return {(name, each.st_size, each.st_ctime_ns) for name, each in files.items()}


class Spare:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: LogFile, checkpoint: str) -> None:
        self._checkpoint, self._versions = checkpoint, _file_versions(checkpoint)
        read_end, self._resume_fd = os.pipe()
        try:
            standby_env = {**environment, "PATCHBAY_STANDBY_FD": str(read_end)}
            self._process = LoggedProcess(command, standby_env, log, [read_end], standby=True)
        except BaseException:
            os.close(self._resume_fd)
            raise
        finally:
            os.close(read_end)

    def activate(self) -> LoggedProcess | None:
        """Resume the process and return it. None if it has exited, or if the files that it read have since changed."""
        if _file_versions(self._checkpoint) != self._versions:
            self.discard()
            return None
        try:
            os.write(self._resume_fd, b"\n")
        except BrokenPipeError:
            self.discard()
            return None
        os.close(self._resume_fd)
        self._process.start_logging()
        return self._process

    def discard(self) -> None:
        os.close(self._resume_fd)
        self._process.kill()
