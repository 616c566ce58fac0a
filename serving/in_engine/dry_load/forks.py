"""Gives each load a fork, so that no load sees another's state."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from serving.in_engine.fake_gpu.meta import StandInGapError
from serving.in_engine.fork_pool import WorkerFailure, run_in_forks

T = TypeVar("T")

_AT_ONCE = min(2, len(os.sched_getaffinity(0)))


def in_forks(tasks: Sequence[Callable[[], T]], seconds: float | None = None) -> list[T]:
    results = []
    for result in run_in_forks(tasks, _AT_ONCE, *[seconds] if seconds else []):
        if isinstance(result, WorkerFailure):
            raise StandInGapError(f"the dry load did not finish. {result.reason}")
        results.append(result)
    return results
