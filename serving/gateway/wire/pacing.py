"""Slows down connections that send tiny HTTP chunks or WebSocket frames, each of which costs the parser a call."""

import asyncio
from time import monotonic

from uvicorn.protocols.http.flow_control import FlowControl

# How many one read may hold without a pause. A frame takes much longer to parse than a chunk.
MAX_UNPACED_CHUNKS = 1024
MAX_UNPACED_FRAMES = 128


class ReadPacer:
    """The pauses of all connections add up, so that together they get about half of the event loop's time at most."""

    def __init__(self) -> None:
        self._idle_until = 0.0

    def pause_for(self, parse_seconds: float) -> float:
        """Return the seconds for which a connection must stop reading after a parse that took this long."""
        now = monotonic()
        self._idle_until = max(self._idle_until + parse_seconds, now) + parse_seconds
        return self._idle_until - now


READ_PACER = ReadPacer()


class PacedFlow(FlowControl):
    """uvicorn's flow control, with a pause that `resume_reading` cannot end early."""

    _pausing = False

    def pause_after(self, parse_seconds: float) -> None:
        pause = READ_PACER.pause_for(parse_seconds)
        if not self._pausing and not self._transport.is_closing():
            self._pausing = True
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(pause, self._end_pause)

    def _end_pause(self) -> None:
        self._pausing = False
        if not self.read_paused and not self._transport.is_closing():
            self._transport.resume_reading()

    def resume_reading(self) -> None:
        if self._pausing:
            self.read_paused = False
        else:
            super().resume_reading()
