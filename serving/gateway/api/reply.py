"""An engine's reply, as the gateway holds it."""

from typing import NamedTuple

from serving.gateway.api.refusals import Headers


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes
