"""An engine's next process, which has got as far as its tokenizer and waits. It uses no GPU until it is taken."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from serving.stack.log_files import LogFile
from serving.stack.logged_process import LoggedProcess

_READ_EARLY = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")


def _state_of(checkpoint: str) -> set[tuple[str, int, int]] | None:
    """None for a hub id, whose commit is pinned."""
    try:
        files = {file.name: file.stat() for file in Path(checkpoint).iterdir() if file.suffix in _READ_EARLY}
    except OSError:
        return None
    return {(name, each.st_size, each.st_ctime_ns) for name, each in files.items()}


class Spare:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: LogFile, checkpoint: str) -> None:
        self._checkpoint, self._state = checkpoint, _state_of(checkpoint)
        theirs, self._go_ahead = os.pipe()
        try:
            waiting = {**environment, "PATCHBAY_STANDBY_FD": str(theirs)}
            self._process = LoggedProcess(command, waiting, log, [theirs], standby=True)
        except BaseException:
            os.close(self._go_ahead)
            raise
        finally:
            os.close(theirs)

    def take(self) -> LoggedProcess | None:
        """None if it has died while it waited, or if what it has read may not go with the weights any more."""
        if _state_of(self._checkpoint) != self._state:
            self.discard()
            return None
        try:
            os.write(self._go_ahead, b"\n")
        except BrokenPipeError:
            self.discard()
            return None
        os.close(self._go_ahead)
        self._process.start_logging()
        return self._process

    def discard(self) -> None:
        os.close(self._go_ahead)
        self._process.kill()
