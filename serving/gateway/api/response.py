"""An engine's buffered HTTP response."""

import msgspec

from serving.gateway.api.errors import Headers


class EngineResponse(msgspec.Struct, frozen=True, gc=False):
    status: int
    headers: Headers
    body: bytes

    def summary(self) -> str:
        return f"HTTP {self.status}: {self.body[:200].decode(errors='replace')}"
