"""Most reads of a stream are one HTTP chunk with one token's event. Those go to the client as they came, unparsed."""

import asyncio

from serving.gateway.api.stream_usage import FINISH_MARKER, USAGE_MARKER
from serving.gateway.wire.sse import RECENT_BYTES, EventStream

# Only a chat's or a completion's chunk opens with its id, so this event is neither an error nor the last.
_EVENT_PREFIX = b'data: {"id"'
_CHUNK_SUFFIX = b"\n\n\r\n"
_NEWLINE = ord("\n")
# By a read's length, how it begins if it is exactly one chunk.
_CHUNK_PREFIXES = {
    len(line := b"%x\r\n" % size) + size + 2: (line + _EVENT_PREFIX, len(line)) for size in range(16, RECENT_BYTES - 8)
}


def ends_between_events(read: bytes, body: bytes) -> bool:
    """Whether the parser, having found this body last in this read, expects the size of a new chunk.

    The read's last two bytes are not body, and no framing but a chunk's end follows two bare line feeds.
    """
    return read.endswith(_CHUNK_SUFFIX) and body.endswith(b"\n\n")


class SsePassthrough:
    """For use only between events, with nothing held back."""

    __slots__ = ("_events", "client")

    def __init__(self, events: EventStream, client: asyncio.Transport) -> None:
        self._events = events
        self.client = client

    def accept(self, read: bytes) -> bool:
        """If so it is counted, and the caller must write it to `client`."""
        if (size := len(read)) not in _CHUNK_PREFIXES:
            return False
        prefix, start = _CHUNK_PREFIXES[size]
        if not read.startswith(prefix) or not read.endswith(_CHUNK_SUFFIX) or read.find(_NEWLINE, start) != size - 4:
            return False
        if read.rfind(USAGE_MARKER) >= 0 or read.rfind(FINISH_MARKER) >= 0:
            return False
        self._events.record(read, 1, size - start - 2)
        return True
