"""When the restart backoff resets, on a fake clock."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest

from serving.messages.supervision import ReplicaStatus
from serving.stack import supervised_engine
from serving.stack.supervised_engine import EnginePolicy, SupervisedEngine

DAY = 86400


@pytest.mark.parametrize(
    ("starting", "serving", "stopped", "crashes"),
    [(1, 1, 1, 2), (1, 601, 0, 0), (1, 1, DAY, 0), (1, 400, 400, 0), (590, 20, 0, 2)],
)
def test_the_backoff_resets_after_ten_minutes_without_a_crash_excluding_startup(
    tmp_path, monkeypatch, starting, serving, stopped, crashes
):
    clock, process, launch = mock.Mock(return_value=DAY), mock.MagicMock(), mock.MagicMock()
    process.recent_output.return_value, process.log_tail.return_value = b"", ""
    launch.plan.checkpoint = "org/model"
    monkeypatch.setattr(supervised_engine, "monotonic", clock)
    monkeypatch.setattr(supervised_engine, "LoggedProcess", lambda *_: process)
    monkeypatch.setattr(supervised_engine, "is_healthy", lambda *_: True)

    def observe_after(seconds, exit_status=None):
        clock.return_value += seconds
        process.poll.return_value = exit_status
        return engine.observe(ReplicaStatus("serving"))

    with contextlib.closing(SupervisedEngine("a", launch, Path("python"), tmp_path, EnginePolicy())) as engine:
        for _ in range(2):
            engine.start()
            observe_after(0, exit_status=1)
            engine.reap(backoff=0)
        engine.start()
        observe_after(starting)
        observe_after(serving)
        engine.sleep()
        assert observe_after(0, exit_status=0).state == "off"
        assert observe_after(stopped).crashes == crashes
