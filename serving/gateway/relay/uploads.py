"""Reads request bodies, within limits on one body's size, on time, and on all bodies together."""

from time import monotonic

from starlette.types import Receive

from serving.gateway.api.refusals import Refusal, client_left
from serving.gateway.config.schema import GatewayConfig, Limits
from serving.gateway.relay.call import Call
from serving.gateway.wire.cycle import cycle_behind
from serving.gateway.wire.link import Link

MIB = 2**20


class Room:
    """The bytes that all uploads hold."""

    used = 0


class Upload:
    """A body, held for as long as its request could be retried."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.body = bytearray()

    def take(self, call: Call, receive: Receive, limits: Limits) -> bool:
        """Take a body that has all come. False if it has to be `read`."""
        if (encoding := call.headers.get(b"content-encoding")) is not None and encoding.lower() != b"identity":
            raise Refusal(415, "compressed_body", "Send the body uncompressed.")
        if (cycle := cycle_behind(receive)) is None or (whole := cycle.take_whole_body()) is None:
            return False
        self.body = whole
        self._room.used += len(whole)
        self._check_room(limits)
        return True

    async def read(self, call: Call, link: Link, receive: Receive, config: GatewayConfig) -> None:
        limits, timeouts = config.limits, config.timeouts
        if self.take(call, receive, limits):
            return
        _check_size(int(call.headers.get(b"content-length", 0)), limits)
        more = True
        while more:
            link.reading.set(min(timeouts.upload_stall, call.started + timeouts.upload - monotonic()))
            message = await receive()
            if message["type"] != "http.request":
                raise client_left()
            part, more = message["body"], message["more_body"]
            # One buffer that grows, since a list of parts and their join would hold the body twice.
            self.body += part
            self._room.used += len(part)
            self._check_room(limits)
        link.reading.clear()

    def _check_room(self, limits: Limits) -> None:
        _check_size(len(self.body), limits)
        if self._room.used > limits.buffered_mib * MIB:
            raise Refusal(503, "overloaded", "The gateway is holding too many request bodies.", retry_after=1)

    def replace(self, body: bytearray) -> None:
        self._room.used += len(body) - len(self.body)
        self.body = body

    def discard(self) -> None:
        if self.body:
            self._room.used -= len(self.body)
            self.body = bytearray()


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_mib * MIB:
        raise Refusal(413, "body_too_large", f"The body is larger than the limit of {limits.body_mib:g} MiB.")
