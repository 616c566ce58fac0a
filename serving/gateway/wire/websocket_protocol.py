"""uvicorn's WebSocket protocol, with limits on the memory and the parsing time that a session can take."""

from time import monotonic
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from serving.gateway.api.errors import ApiError
from serving.gateway.wire.pacing import MAX_UNPACED_FRAMES, READ_PACER

# One read can hold 40,000 frames, which would take a third of a second to parse at once.
_SLICE_BYTES = 4096


class GatewayWebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unparsed = bytearray()
        self._frame_count = 0
        self._pausing = False

    def data_received(self, data: bytes) -> None:
        """Charge bytes as they arrive. A partial message is buffered here, where ASGI cannot see it."""
        try:
            if self.handshake_initiated and (charge := self.scope["state"].get("charge")):
                charge(len(data))
        except ApiError as error:
            self.conn.fail(CloseCode.TRY_AGAIN_LATER, str(error))
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.close()
        else:
            self._unparsed += data
            self._parse()

    def _parse(self) -> None:
        """Parse what has been read, or stop after many frames and continue after a pause."""
        self._frame_count, started = 0, monotonic()
        while self._unparsed and not self._pausing and not self.transport.is_closing():
            super().data_received(bytes(self._unparsed[:_SLICE_BYTES]))
            del self._unparsed[:_SLICE_BYTES]
            if self._frame_count > MAX_UNPACED_FRAMES and not self.transport.is_closing():
                self._pausing = True
                self.transport.pause_reading()
                self.loop.call_later(READ_PACER.pause_for(monotonic() - started), self._end_pause)

    def _end_pause(self) -> None:
        self._pausing = False
        self._parse()
        if not self._pausing and not self.read_paused and not self.transport.is_closing():
            self.transport.resume_reading()

    def handle_events(self) -> None:
        self._frame_count += len(self.conn.events)
        super().handle_events()

    async def receive(self) -> Any:
        message = await super().receive()
        # uvicorn resumes reading whenever its queue of messages is empty.
        if self._pausing and not self.transport.is_closing():
            self.transport.pause_reading()
        return message

    def shutdown(self) -> None:
        """Do nothing, so that a session can drain as a stream does. uvicorn would close it at once."""
