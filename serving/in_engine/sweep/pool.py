"""Measures cases in worker processes, so that a crash or a hang loses only its own case."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from serving.in_engine.fork_pool import WorkerFailure, map_in_workers
from serving.messages.sweep import Case, Status, SweepCell

Measure = Callable[[Case], SweepCell]
SetUp = Callable[[], AbstractContextManager[Measure]]


def measure_all(cases: Sequence[Case], set_up: SetUp, workers: int, seconds: float) -> Iterator[SweepCell]:
    """Yield each case's cell as it finishes. `seconds` is the timeout for a worker's setup, and for each case."""
    for index, cell in map_in_workers(cases, set_up, workers, seconds):
        yield SweepCell(cases[index], Status.CRASHED, detail=cell.reason) if isinstance(cell, WorkerFailure) else cell
