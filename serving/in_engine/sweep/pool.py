"""Measures cases in worker processes, so that one that dies or hangs costs its own cell and no other."""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait

from serving.in_engine.probes import describe_crash
from serving.messages.sweep import Case, Status, SweepCell

Measure = Callable[[Case], SweepCell]
SetUp = Callable[[], AbstractContextManager[Measure]]


class SetUpError(Exception):
    """A worker could not get ready, so no case can be measured."""


def measure_all(cases: Sequence[Case], set_up: SetUp, workers: int, seconds: float) -> Iterator[SweepCell]:
    """Yield a cell for each case, as it ends. Setting a worker up, and each case, may take `seconds`."""
    waiting = list(reversed(cases))
    pool = [_Worker(set_up, seconds) for _ in range(min(workers, len(cases)))]
    try:
        while pool:
            wait([worker.pipe for worker in pool], min(worker.deadline for worker in pool) - time.monotonic())
            for worker in [worker for worker in pool if worker.is_due()]:
                if cell := worker.collect():
                    yield cell
                if waiting and worker.usable:
                    worker.assign(waiting.pop())
                    continue
                worker.stop()
                pool.remove(worker)
                if waiting:
                    pool.append(_Worker(set_up, seconds))
    finally:
        for worker in pool:
            worker.stop()


class _Worker:
    def __init__(self, set_up: SetUp, seconds: float) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(set_up, far_end))
        self._process.start()
        far_end.close()
        self._seconds = seconds
        self._case: Case | None = None
        self.deadline = time.monotonic() + seconds
        self.usable = True

    def assign(self, case: Case) -> None:
        self._case, self.deadline = case, time.monotonic() + self._seconds
        with contextlib.suppress(ConnectionError):  # `collect` reports a worker that has died
            self.pipe.send(case)

    def is_due(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def collect(self) -> SweepCell | None:
        """The cell of the assigned case, or None from a worker that has just got ready."""
        message = self._receive()
        if not isinstance(message, str):
            return message
        if self._case is None:
            raise SetUpError(message)
        self.usable = False
        return SweepCell(self._case, Status.CRASHED, detail=message)

    def _receive(self) -> SweepCell | str | None:
        if not self.pipe.poll():
            return f"stopped after {self._seconds:g} s"
        try:
            message: SweepCell | str | None = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return f"its process ended with status {self._process.exitcode}"
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _work(set_up: SetUp, pipe: Connection) -> None:
    """Sends None when ready, then a cell for each case. A text is its last message, and says what ended it."""
    try:
        with set_up() as measure:
            pipe.send(None)
            while True:
                pipe.send(measure(pipe.recv()))
    except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
        traceback.print_exc()
        pipe.send(describe_crash(error))
