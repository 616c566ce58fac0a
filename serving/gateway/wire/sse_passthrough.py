"""The fast path for streams. Most reads are one HTTP chunk with one token's event, and are forwarded unparsed."""

import asyncio

from serving.gateway.api.stream_usage import FINISH_MARKER, USAGE_MARKER
from serving.gateway.wire.sse import RECENT_BYTES, EventStream

# Only a chat or completion chunk starts with its id, so such an event is neither an error nor the terminator.
_EVENT_PREFIX = b'data: {"id"'
_CHUNK_SUFFIX = b"\n\n\r\n"
_NEWLINE = ord("\n")
# Maps a read's length to the prefix that it has if it is exactly one chunk, and the length of the size line.
_CHUNK_PREFIXES = {
    len(line := b"%x\r\n" % size) + size + 2: (line + _EVENT_PREFIX, len(line)) for size in range(16, RECENT_BYTES - 8)
}


def ends_between_events(read: bytes, body: bytes) -> bool:
    """Whether this read ends at both a chunk boundary and an event boundary. `body` is its last piece of body.

    The read's last two bytes are then not body, and the only framing that can follow two bare line feeds is a chunk's
    end.
    """
    return read.endswith(_CHUNK_SUFFIX) and body.endswith(b"\n\n")


class SsePassthrough:
    """Recognizes reads that can be forwarded as they are. Valid only between events, with nothing buffered."""

    __slots__ = ("_events", "client")

    def __init__(self, events: EventStream, client: asyncio.Transport) -> None:
        self._events = events
        self.client = client

    def accept(self, read: bytes) -> bool:
        """Whether the read is one ordinary token event.

        If so, it is counted, and the caller must write it to `client`.
        """
        if (size := len(read)) not in _CHUNK_PREFIXES:
            return False
        prefix, start = _CHUNK_PREFIXES[size]
        if not read.startswith(prefix) or not read.endswith(_CHUNK_SUFFIX) or read.find(_NEWLINE, start) != size - 4:
            return False
        if read.rfind(USAGE_MARKER) >= 0 or read.rfind(FINISH_MARKER) >= 0:
            return False
        self._events.record(read, 1, size - start - 2)
        return True
