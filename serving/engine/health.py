"""Health checks of an engine or a gateway."""

import math
import time
from collections.abc import Callable

from serving.engine.http import try_get
from serving.engine.processes import ProcessGroup


def is_healthy(host: str, port: int) -> bool:
    return try_get(host, port, "/health") is not None


def wait_until_healthy(
    process: ProcessGroup,
    host: str,
    port: int,
    *,
    deadline: float = math.inf,
    interval: float = 0.25,
    on_poll: Callable[[], None] = lambda: None,
) -> bool:
    """Poll /health until it returns 200. Return False if the process exits or the monotonic `deadline` passes first."""
    while not is_healthy(host, port):
        if process.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(interval)
        on_poll()
    return True
