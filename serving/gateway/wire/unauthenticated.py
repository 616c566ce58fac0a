"""Bounds the descriptors and the memory of connections that have not shown a key."""

import errno
import resource
from collections import OrderedDict
from typing import Protocol

from serving.gateway.logs import log_rate_limited

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_MOST = 4096
_SHARE_OF_DESCRIPTORS = 4
_MOST_BULKY = 64


class Stranger(Protocol):
    def turn_away(self) -> None: ...


class Strangers:
    """The oldest makes room for the newest, so a probe or a client with a key always gets in."""

    def __init__(self) -> None:
        self.most = min(_MOST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS)
        self.dropped = 0
        self._all: OrderedDict[Stranger, None] = OrderedDict()
        self._bulky: OrderedDict[Stranger, None] = OrderedDict()

    def add(self, stranger: Stranger) -> None:
        self._join(self._all, stranger, self.most)

    def note_bulk(self, stranger: Stranger) -> None:
        """It may be holding buffers, and there is room for far fewer of those."""
        if stranger in self._all:
            self._join(self._bulky, stranger, _MOST_BULKY)

    def discard(self, stranger: Stranger) -> None:
        self._all.pop(stranger, None)
        self._bulky.pop(stranger, None)

    def _join(self, line: OrderedDict[Stranger, None], stranger: Stranger, most: int) -> None:
        line[stranger] = None
        if len(line) > most:
            oldest = next(iter(line))
            self.discard(oldest)
            self.dropped += 1
            log_rate_limited("keyless_connections", problem=f"More than {most} connections have shown no key.")
            oldest.turn_away()
