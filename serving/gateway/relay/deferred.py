"""Work that no client waits for. Done for many requests at once, it finds its code in the processor's caches."""

import asyncio
from collections import deque
from collections.abc import Callable

_SECONDS = 0.02


class DeferredCalls:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._due = False

    def add(self, function: Callable[..., None], *arguments: object) -> None:
        self._waiting.append((function, arguments))
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(_SECONDS, self.finish)

    def finish(self) -> None:
        self._due = False
        while self._waiting:
            function, arguments = self._waiting.popleft()
            function(*arguments)
