"""Where replicas are: URLs from the configuration, and the addresses behind a DNS name."""

import asyncio
import re
import socket
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

_DNS = "dns+"
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    prefix: str = ""
    tls_name: str | None = None
    discover: bool = False

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{_DNS if self.discover else ''}{'https' if self.tls_name else 'http'}://{self.authority}{self.prefix}"


def parse_address(url: object) -> Address:
    """Read `http://host:port` or `dns+http://name:port`. A trailing / or /v1 is dropped."""
    if not isinstance(url, str):
        raise ValueError("a replica is a URL, such as http://10.0.0.5:8000")
    if "@" in url:
        raise ValueError("a replica's URL cannot hold a password. Give the model an 'engine-key'")
    url = url.strip()
    try:
        parts = urlsplit(url.removeprefix(_DNS))
        port = parts.port
    except ValueError as error:
        raise ValueError(f"'{url}' is not a URL: {error}") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError(f"'{url}' must begin with http://, https:// or dns+http://, and name a host")
    labels_fit = all(0 < len(label) < 64 for label in parts.hostname.removesuffix(".").split("."))
    if parts.query or parts.fragment or port == 0 or not labels_fit or not re.fullmatch(r"[!-~]+", url):
        raise ValueError(f"'{url}' must have the form http://HOST:PORT, in ASCII and with no spaces or query")
    return Address(
        host=parts.hostname,
        port=port or _DEFAULT_PORTS[parts.scheme],
        prefix=parts.path.rstrip("/").removesuffix("/v1"),
        tls_name=parts.hostname if parts.scheme == "https" else None,
        discover=url.startswith(_DNS),
    )


async def resolve(name: Address) -> list[Address]:
    """One replica for each address of the name. Raises OSError when it has none."""
    records = await asyncio.get_running_loop().getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    # A dual-stack pod has an address in each family, and must count once.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    return [replace(name, host=host, discover=False) for host in sorted({str(record[4][0]) for record in records})]
