"""Runs each load in its own fork, to isolate its global state."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from serving.in_engine.fake_gpu.meta import NotSimulatedError
from serving.in_engine.fork_pool import WorkerFailure, run_in_forks

T = TypeVar("T")

_MAX_WORKERS = min(2, len(os.sched_getaffinity(0)))


def in_forks(tasks: Sequence[Callable[[], T]], seconds: float | None = None) -> list[T]:
    results = []
    for result in run_in_forks(tasks, _MAX_WORKERS, *[seconds] if seconds else []):
        if isinstance(result, WorkerFailure):
            raise NotSimulatedError(f"the dry load did not finish. {result.reason}")
        results.append(result)
    return results
