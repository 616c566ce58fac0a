"""Limits the file descriptors and memory of connections that have not presented an API key."""

import errno
import resource
from collections import OrderedDict
from typing import Protocol

from serving.gateway.logs import log_rate_limited

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_MAX_CONNECTIONS = 4096
_DESCRIPTOR_LIMIT_DIVISOR = 4
_MAX_BUFFERING = 64


class Evictable(Protocol):
    def evict(self) -> None: ...


class UnauthenticatedConnections:
    """Evicts the oldest connection when full, so that a health probe or a client with a key can always connect."""

    def __init__(self) -> None:
        self.limit = min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTOR_LIMIT_DIVISOR)
        self.dropped = 0
        self._all: OrderedDict[Evictable, None] = OrderedDict()
        self._buffering: OrderedDict[Evictable, None] = OrderedDict()

    def add(self, connection: Evictable) -> None:
        self._enqueue(self._all, connection, self.limit)

    def mark_buffering(self, connection: Evictable) -> None:
        """Note that the connection may be holding buffers. Such connections have a much lower limit."""
        if connection in self._all:
            self._enqueue(self._buffering, connection, _MAX_BUFFERING)

    def discard(self, connection: Evictable) -> None:
        self._all.pop(connection, None)
        self._buffering.pop(connection, None)

    def _enqueue(self, queue: OrderedDict[Evictable, None], connection: Evictable, limit: int) -> None:
        queue[connection] = None
        if len(queue) > limit:
            oldest = next(iter(queue))
            self.discard(oldest)
            self.dropped += 1
            log_rate_limited("keyless_connections", problem=f"More than {limit} connections are unauthenticated.")
            oldest.evict()
