"""Runs work in copies of this process, so that vLLM is imported once and no load sees another's state."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from typing import IO, TypeVar

from serving.in_engine.stand_ins.meta import StandInGapError

T = TypeVar("T")

_AT_ONCE = min(2, len(os.sched_getaffinity(0)))


def in_forks(tasks: Sequence[Callable[[], T]]) -> list[T]:
    results: list[T] = []
    for first in range(0, len(tasks), _AT_ONCE):
        started = [_start(task) for task in tasks[first : first + _AT_ONCE]]
        ended = [(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), file) for process, file in started]
        for status, file in ended:
            if status:
                how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                raise StandInGapError(f"the dry load {how}")
            with file:
                file.seek(0)
                results.append(pickle.load(file))
    return results


def _start(task: Callable[[], object]) -> tuple[int, IO[bytes]]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    sys.stdout.flush()
    if process := os.fork():
        return process, file
    status = 1
    try:
        pickle.dump(task(), file)
        file.flush()
        status = 0
    except BaseException:  # noqa: BLE001 - a fork must never return into its parent's code
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)
