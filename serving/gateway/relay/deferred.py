"""Batches work that no client waits for. Running it for many requests at once keeps its code in the CPU cache."""

import asyncio
from collections import deque
from collections.abc import Callable

_BATCH_SECONDS = 0.02


class DeferredCalls:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._due = False

    def add(self, function: Callable[..., None], *arguments: object) -> None:
        self._waiting.append((function, arguments))
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)

    def flush(self) -> None:
        """Run all pending calls now."""
        self._due = False
        while self._waiting:
            function, arguments = self._waiting.popleft()
            function(*arguments)
