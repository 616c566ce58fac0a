"""Measures cases in workers, so that one that dies or hangs costs its own cell and no other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from serving.in_engine.fork_pool import WorkerFailure, map_in_workers
from serving.messages.sweep import Case, Status, SweepCell

Measure = Callable[[Case], SweepCell]
SetUp = Callable[[], AbstractContextManager[Measure]]


def measure_all(cases: Sequence[Case], set_up: SetUp, workers: int, seconds: float) -> Iterator[SweepCell]:
    """Yield a cell for each case, as it ends. Setting a worker up, and each case, may take `seconds`."""
    for index, cell in map_in_workers(cases, set_up, workers, seconds):
        yield SweepCell(cases[index], Status.CRASHED, detail=cell.reason) if isinstance(cell, WorkerFailure) else cell
