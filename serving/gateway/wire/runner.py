"""Runs all of a connection's requests in one task, since waking a task costs far less than creating one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from serving.gateway.wire.cycle import RequestCycle


class RequestRunner:
    __slots__ = ("_app", "_busy", "_closed", "_idle", "_loop", "_next")

    def __init__(self, app: Callable[..., Awaitable[None]], busy: set[asyncio.Task[None]]) -> None:
        """`busy` is the set of tasks that the server waits for when it drains."""
        self._app, self._busy = app, busy
        self._loop = asyncio.get_running_loop()
        self._idle: asyncio.Task[None] | None = None
        self._next: asyncio.Future[RequestCycle | None]
        self._closed = False

    def start(self, cycle: RequestCycle) -> None:
        task, self._idle = self._idle, None
        if task is None or self._next.done():
            task = self._loop.create_task(self._run(cycle))
        else:
            self._next.set_result(cycle)
        self._busy.add(task)

    def close(self) -> None:
        """End the task once it is idle."""
        if self._idle and not self._next.done():
            self._next.set_result(None)
        self._idle, self._closed = None, True

    async def _run(self, cycle: RequestCycle | None) -> None:
        task = asyncio.current_task()
        assert task
        while cycle:
            try:
                await self._app(cycle.scope, cycle.receive, cycle.send)
            except (Exception, asyncio.CancelledError):
                logging.exception("A request failed")
                if not cycle.response_started:
                    await cycle.send_500_response()
            finally:
                self._busy.discard(task)
                if not cycle.response_scheduled and not cycle.response_complete:
                    cycle.transport.close()
            # Exit if a pipelined request has its own task, or if the next request would inherit a cancellation.
            if self._idle or self._closed or task.cancelling():
                return
            self._idle, self._next = task, self._loop.create_future()
            cycle = await self._next
