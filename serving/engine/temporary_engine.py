"""A short-lived engine on loopback, with no gateway."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from serving.engine.health import wait_until_healthy
from serving.engine.http import NoResponseError, http_request
from serving.engine.launch import Launch
from serving.engine.logs import PROGRESS_SECONDS, describe_failure, latest_activity
from serving.engine.processes import ProcessGroup
from serving.errors import EngineError

# A first request may compile kernels.
_RESPONSE_TIMEOUT_SECONDS = 900


@contextlib.contextmanager
def temporary_engine(launch: Launch, python: Path, log: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Start an engine, and yield once it is healthy. Raise EngineError if it exits first."""
    with ProcessGroup(launch.command(python), launch.environment(python, os.environ), log) as process:
        started = last_report = time.monotonic()

        def report_progress() -> None:
            nonlocal last_report
            if time.monotonic() - last_report >= PROGRESS_SECONDS:
                last_report = time.monotonic()
                say(f"{launch.plan.name} ({last_report - started:.0f} s): {latest_activity(process.log_lines())}")

        if not wait_until_healthy(process, launch.host, launch.port, on_poll=report_progress):
            raise EngineError(describe_failure(f"The engine {process.describe_exit(process.wait())}", process))
        yield


def post(launch: Launch, path: str, body: bytes, max_bytes: int | None = None) -> tuple[int, bytes]:
    try:
        return http_request(
            launch.host,
            launch.port,
            path,
            timeout=_RESPONSE_TIMEOUT_SECONDS,
            headers=launch.authorization,
            json=body,
            max_bytes=max_bytes,
        )
    except NoResponseError as error:
        raise EngineError(f"The engine did not respond: {error}.") from None
