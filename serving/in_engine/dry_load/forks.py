"""Gives each load a fork, so that no load sees another's state."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from serving.in_engine.fake_gpu.meta import StandInGapError
from serving.in_engine.forks import Lost, each_in_a_fork

T = TypeVar("T")

_AT_ONCE = min(2, len(os.sched_getaffinity(0)))


def in_forks(tasks: Sequence[Callable[[], T]], seconds: float | None = None) -> list[T]:
    results = []
    for result in each_in_a_fork(tasks, _AT_ONCE, *[seconds] if seconds else []):
        if isinstance(result, Lost):
            raise StandInGapError(f"the dry load did not finish. {result.reason}")
        results.append(result)
    return results
