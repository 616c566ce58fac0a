"""What a command can learn from a gateway that is running."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from serving.engine.asking import fetch

_SERVING_METRIC = "patchbay_serving_replicas"


@dataclass(frozen=True)
class GatewayAddress:
    host: str
    port: int
    api_key: str | None = None

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def is_alive(self) -> bool:
        return fetch(self.host, self.port, "/health") is not None

    def models(self) -> set[str]:
        """Those being served. The metrics need no key, and any key may be limited to some models or be removed."""
        families = text_string_to_metric_families((fetch(self.host, self.port, "/metrics") or b"").decode())
        counts = [sample for family in families if family.name == _SERVING_METRIC for sample in family.samples]
        return {sample.labels["model"] for sample in counts if sample.value}
