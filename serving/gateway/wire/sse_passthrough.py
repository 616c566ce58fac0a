"""Most reads of a stream are one HTTP chunk with one token's event. Those go to the client as they came, unparsed."""

import asyncio

from serving.gateway.api.stream_usage import COUNTED, FINISHED
from serving.gateway.wire.sse import RECENT_BYTES, EventStream

# Only a chat's or a completion's chunk opens with its id, so this event is neither an error nor the last.
_OPENING = b'data: {"id"'
_ENDING = b"\n\n\r\n"
_NEWLINE = ord("\n")
# By a read's length, how it begins if it is exactly one chunk.
_BEGINNINGS = {
    len(line := b"%x\r\n" % size) + size + 2: (line + _OPENING, len(line)) for size in range(16, RECENT_BYTES - 8)
}


def ends_between_events(read: bytes, body: bytes) -> bool:
    """Whether the parser, having found this body last in this read, expects the size of a new chunk.

    The read's last two bytes are not body, and no framing but a chunk's end follows two bare line feeds.
    """
    return read.endswith(_ENDING) and body.endswith(b"\n\n")


class Shortcut:
    """For use only between events, with nothing held back."""

    __slots__ = ("_events", "client")

    def __init__(self, events: EventStream, client: asyncio.Transport) -> None:
        self._events = events
        self.client = client

    def takes(self, read: bytes) -> bool:
        """If so it is counted, and the caller must write it to `client`."""
        if (size := len(read)) not in _BEGINNINGS:
            return False
        beginning, start = _BEGINNINGS[size]
        if not read.startswith(beginning) or not read.endswith(_ENDING) or read.find(_NEWLINE, start) != size - 4:
            return False
        if read.rfind(COUNTED) >= 0 or read.rfind(FINISHED) >= 0:
            return False
        self._events.note(read, 1, size - start - 2)
        return True
