"""Slows down connections that send a body in tiny chunks, each of which costs a call from the parser."""

import asyncio
from time import monotonic

from uvicorn.protocols.http.flow_control import FlowControl

MAX_UNPACED_CHUNKS = 1024
"""The number of chunks allowed in one read without a pause."""


class PacedFlow(FlowControl):
    """uvicorn's flow control, with a pause that `resume_reading` cannot end early."""

    _idle_until = 0.0
    """The pauses of all connections add up, so that together they get at most half of the event loop's time."""
    _pausing = False

    def pause_after(self, seconds: float) -> None:
        """Pause reading in proportion to the time that the latest read took to parse."""
        now = monotonic()
        PacedFlow._idle_until = max(PacedFlow._idle_until + seconds, now) + seconds
        if not self._pausing and not self._transport.is_closing():
            self._pausing = True
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(PacedFlow._idle_until - now, self._end_pause)

    def _end_pause(self) -> None:
        self._pausing = False
        if not self.read_paused and not self._transport.is_closing():
            self._transport.resume_reading()

    def resume_reading(self) -> None:
        if self._pausing:
            self.read_paused = False
        else:
            super().resume_reading()
