"""Reads request bodies, within limits on one body's size, on time, and on all bodies together."""

from time import monotonic

from starlette.types import Receive

from serving.gateway.call import Call
from serving.gateway.config import GatewayConfig, Limits
from serving.gateway.link import Link
from serving.gateway.refusals import Refusal, client_left

MIB = 2**20


class Room:
    """The bytes that all uploads hold."""

    used = 0


class Upload:
    """A body, held for as long as its request could be retried."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._size = 0
        self.body = b""

    async def read(self, call: Call, link: Link, receive: Receive, config: GatewayConfig) -> None:
        limits, timeouts = config.limits, config.timeouts
        if call.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise Refusal(415, "compressed_body", "Send the body uncompressed.")
        _check_size(int(call.headers.get(b"content-length", 0)), limits)
        parts: list[bytes] = []
        more = True
        while more:
            link.reading.set(min(timeouts.upload_stall, call.started + timeouts.upload - monotonic()))
            message = await receive()
            if message["type"] != "http.request":
                raise client_left()
            part, more = message["body"], message["more_body"]
            parts.append(part)
            self._size += len(part)
            self._room.used += len(part)
            _check_size(self._size, limits)
            if self._room.used > limits.buffered_mib * MIB:
                raise Refusal(503, "overloaded", "The gateway is holding too many request bodies.", retry_after=1)
        link.reading.clear()
        self.body = b"".join(parts)

    def discard(self) -> None:
        self._room.used -= self._size
        self._size, self.body = 0, b""


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_mib * MIB:
        raise Refusal(413, "body_too_large", f"The body is larger than the limit of {limits.body_mib:g} MiB.")
