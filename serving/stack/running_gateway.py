"""Where the gateway of `up` listens."""

from dataclasses import dataclass

from serving.engine.http import try_get


@dataclass(frozen=True)
class GatewayAddress:
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def is_alive(self) -> bool:
        return try_get(self.host, self.port, "/health") is not None
