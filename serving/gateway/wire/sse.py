"""Splits a server-sent event stream into complete events, so that an error event can follow any interruption."""

import re
from collections import deque

from serving.gateway.api.routes import line_start_pattern
from serving.gateway.wire.errors import UpstreamError

_MAX_EVENT_BYTES = 64 * 2**20
_RECENT_READS = 24
RECENT_BYTES = 2048
_MEASURED_BYTES = 65536
_NEWLINE = ord("\n")
_DATA = line_start_pattern(b"data")
_ERROR_NAME = line_start_pattern(b"event:", rb" ?(?:error|response\.failed)")
_ERROR_DATA = line_start_pattern(b"data:", rb' ?\{(?:"type": ?)?"error"')
_EVENT = re.compile(rb"^(?:event:.*\n)?data:.*\n\n", re.MULTILINE)
_TEXTS = re.compile(rb'"(?:content|text|delta|reasoning(?:_content)?|thinking|arguments|partial_json)": ?"([^"]*)"')
_SERVER_ERROR = re.compile(
    rb'data: ?\{(?:"error".*"code": ?50[0234]\b|"type": ?"error".*"type": ?"(?:api|internal|overloaded)_error")'
)


class EventStream:
    """Buffers a partial event, counts complete ones, and keeps the most recent for inspection."""

    __slots__ = ("_held", "_last", "_recent", "count", "size")

    def __init__(self) -> None:
        self._held = bytearray()
        self._last = b""
        self.count = self.size = 0
        """The number of events so far, and their total bytes."""
        self._recent: deque[bytes] = deque(maxlen=_RECENT_READS)

    def feed(self, data: bytes) -> bytes:
        """Returns the events that this data completes, and buffers a trailing partial event."""
        if (self._held or not data.endswith(b"\n\n")) and not (data := self._split(data)):
            return data
        # Comments, such as keep-alives, do not count as progress.
        if data.startswith(b"data") or _DATA.search(data):
            self.record(data, 1 if data.find(_NEWLINE) == len(data) - 2 else data.count(b"\n\n") or 1, len(data))
        return data

    def record(self, events: bytes, count: int, size: int) -> None:
        """Record complete events. They may be surrounded by HTTP chunk framing, on lines of its own."""
        self._recent.append(self._last[-RECENT_BYTES:])
        self._last = events
        self.count += count
        self.size += size

    @property
    def has_started(self) -> bool:
        return bool(self._last)

    def _split(self, data: bytes) -> bytes:
        held = self._held
        start = max(0, len(held) - 2)
        held += data
        ends = [found + len(blank) for blank in (b"\n\n", b"\n\r\n") if (found := held.rfind(blank, start)) >= 0]
        end = max(ends, default=0)
        complete = bytes(held[:end])
        del held[:end]
        if len(held) > _MAX_EVENT_BYTES:
            raise UpstreamError("the engine sent an event that exceeds the size limit")
        return complete

    @property
    def remainder(self) -> bytes:
        return bytes(self._held)

    def tail(self) -> bytes:
        """Returns the latest events, which hold the usage and enough text to detect repetition."""
        return b"".join([*self._recent, self._last])

    def max_tokens(self) -> int:
        """Returns an upper bound on the tokens so far: one for each byte that is not the JSON around the text."""
        recent = self.tail()[-_MEASURED_BYTES:].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        overheads = [
            len(event) - sum(map(len, texts)) for event in _EVENT.findall(recent) if (texts := _TEXTS.findall(event))
        ]
        return max(self.count, self.size - self.count * min(overheads, default=0))

    def has_ended(self, last_event: re.Pattern[bytes]) -> bool:
        """Whether the stream has reached its terminating event or an error event."""
        return bool(last_event.search(self._last)) or _has_error(self._last)

    def reports_error(self) -> bool:
        return _has_error(self._last) or (bool(self._recent) and _has_error(self._recent[-1]))


def _has_error(events: bytes) -> bool:
    return bool(_ERROR_DATA.search(events) or _ERROR_NAME.search(events))


def starts_with_server_error(events: bytes) -> bool:
    """vLLM sends a stream's headers early, so a crash before the first token is reported in an event."""
    first = _DATA.search(events)
    return bool(first and _SERVER_ERROR.match(events, first.start()))
