"""An engine's reply, as the gateway holds it."""

from typing import NamedTuple

from serving.gateway.api.refusals import Headers


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    def summary(self) -> str:
        return f"HTTP {self.status}: {self.body[:200].decode(errors='replace')}"
