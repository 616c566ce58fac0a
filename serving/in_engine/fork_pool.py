"""A pool of forked workers. vLLM is imported once, and an item that crashes or hangs does not affect the others."""

import contextlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_DAY_SECONDS = 86400


@dataclass(frozen=True)
class WorkerFailure:
    """Returned in place of a result when the worker raised, crashed or timed out."""

    reason: str


class WorkerSetupError(Exception):
    """A worker's setup failed, so no item can run."""


def describe_crash(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def map_in_workers(
    items: Sequence[Item],
    set_up: Callable[[], AbstractContextManager[Callable[[Item], Result]]],
    workers: int,
    seconds: float,
    *,
    reuse: bool = True,
) -> Iterator[tuple[int, Result | WorkerFailure]]:
    """Yield each item's index and result as it finishes. `seconds` is the timeout of each setup and each item."""
    waiting = list(reversed(range(len(items))))
    pool: list[_Worker] = []
    try:
        while pool or waiting:
            while waiting and len(pool) < workers:
                pool.append(_Worker(items, set_up, seconds, waiting.pop()))
            wait([worker.pipe for worker in pool], min(worker.deadline for worker in pool) - time.monotonic())
            for worker in [worker for worker in pool if worker.is_due()]:
                message = worker.receive()
                if not worker.ready:
                    if isinstance(message, WorkerFailure):
                        raise WorkerSetupError(message.reason)
                    worker.assign(worker.index)
                    continue
                yield worker.index, message
                if waiting and reuse and not isinstance(message, WorkerFailure):
                    worker.assign(waiting.pop())
                else:
                    pool.remove(worker)
                    worker.stop()
    finally:
        for worker in pool:
            worker.stop()


def run_in_forks(
    tasks: Sequence[Callable[[], Result]], workers: int, seconds: float = _DAY_SECONDS
) -> list[Result | WorkerFailure]:
    """Run each task in a fresh fork, so that none sees another's state. Return the results in order."""
    results = dict(map_in_workers(tasks, lambda: contextlib.nullcontext(_call), workers, seconds, reuse=False))
    return [results[index] for index in range(len(tasks))]


def _call(task: Callable[[], Result]) -> Result:
    return task()


class _Worker:
    def __init__(self, items: Sequence[Any], set_up: Callable[[], Any], seconds: float, index: int) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, child_end = context.Pipe()
        self._process = context.Process(target=self._work, args=(items, set_up, child_end))
        self._process.start()
        child_end.close()
        self._seconds = seconds
        self.index = index
        self.deadline = time.monotonic() + seconds
        self.ready = False

    def _work(self, items: Sequence[Any], set_up: Callable[[], Any], pipe: Connection) -> None:
        """The worker's loop. It inherits the items, sends None when ready, and then one result for each index."""
        # Close the parent's end, or the worker would not notice that the parent has died.
        self.pipe.close()
        try:
            with set_up() as do:
                _send(pipe, None)
                while True:
                    _send(pipe, do(items[pipe.recv()]))
        except Exception as error:  # noqa: BLE001 - reported, and never as a verdict
            traceback.print_exc()
            _send(pipe, WorkerFailure(describe_crash(error)))

    def assign(self, index: int) -> None:
        self.index, self.ready, self.deadline = index, True, time.monotonic() + self._seconds
        with contextlib.suppress(ConnectionError):  # `receive` reports a worker that has died
            self.pipe.send(index)

    def is_due(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def receive(self) -> Any:
        if not self.pipe.poll():
            return WorkerFailure(f"It was stopped after {self._seconds:g} s.")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return WorkerFailure(f"Its process ended with status {self._process.exitcode}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _send(pipe: Connection, message: object) -> None:
    # The worker may be killed as soon as this arrives.
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(message)
