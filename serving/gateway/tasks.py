"""Background tasks whose exceptions are logged as soon as they are raised."""

import asyncio
from collections.abc import Coroutine


def _report_crash(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "A background task failed", "exception": error})


def spawn(coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(coroutine)
    task.add_done_callback(_report_crash)
    return task
