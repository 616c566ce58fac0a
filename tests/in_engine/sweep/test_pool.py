"""The sweep's worker pool, with workers that crash or hang as a kernel can."""

import contextlib
import multiprocessing
import os
import signal

import pytest

from serving.in_engine.fork_pool import WorkerSetupError
from serving.in_engine.sweep.pool import measure_all
from serving.messages.sweep import Case, Status, SweepCell

# Other tests leave threads behind, and these workers touch none of their locks.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def misbehave(case):
    if case.backend == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if case.backend == "faults":
        raise RuntimeError("illegal memory access")
    if case.backend == "hangs":
        signal.pause()
    return SweepCell(case, Status.RIGHT, 0.0, detail=str(os.getpid()))


def sweep(*backends, workers=1, seconds=60):
    cases = [Case("bf16", backend, width=index) for index, backend in enumerate(backends)]
    cells = list(measure_all(cases, lambda: contextlib.nullcontext(misbehave), workers, seconds))
    assert multiprocessing.active_children() == []
    assert sorted(cell.case.width for cell in cells) == list(range(len(backends)))
    return sorted(cells, key=lambda cell: cell.case.width)


def test_workers_are_reused():
    cells = sweep(*["fine"] * 12, workers=3)
    assert {cell.status for cell in cells} == {Status.RIGHT}
    assert len({cell.detail for cell in cells}) <= 3


@pytest.mark.parametrize(
    ("backend", "cause", "seconds"),
    [("killed", "status -9", 60), ("faults", "illegal memory access", 60), ("hangs", "stopped after 5 s", 5)],
)
def test_a_worker_failure_marks_only_its_own_case_as_crashed(backend, cause, seconds):
    first, failed, last = sweep("fine", backend, "fine", seconds=seconds)
    assert (failed.status, failed.error) == (Status.CRASHED, None)
    assert cause in failed.detail
    assert first.status == last.status == Status.RIGHT
    assert first.detail != last.detail


def test_a_worker_that_cannot_start_ends_the_sweep():
    def set_up():
        raise ImportError("no module named vllm")

    with pytest.raises(WorkerSetupError, match="no module named vllm"):
        list(measure_all([Case("bf16", "auto")] * 4, set_up, 2, 60))
    assert multiprocessing.active_children() == []
