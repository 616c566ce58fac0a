"""Parses replica URLs and resolves DNS names."""

import asyncio
import contextlib
import ipaddress
import re
import socket
import threading
from concurrent.futures import Future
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
    except ValueError:
        raise ValueError("this is not a URL. Write http://HOST:PORT, with a port up to 65535") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("a replica's URL must begin with http://, https:// or dns+http://, and name a host")
    labels_fit = all(0 < len(label) < 64 for label in parts.hostname.removesuffix(".").split("."))
    if parts.query or parts.fragment or port == 0 or not labels_fit or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("a replica's URL must have the form http://HOST:PORT, in ASCII and with no spaces or query")
    return Address(
        host=parts.hostname,
        port=port or _DEFAULT_PORTS[parts.scheme],
        prefix=parts.path.rstrip("/").removesuffix("/v1"),
        tls_name=parts.hostname if parts.scheme == "https" else None,
        discover=url.startswith(_DNS),
    )


_lookups: dict[str, Future[list[str]]] = {}


def _look_up(host: str, result: Future[list[str]]) -> None:
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        del _lookups[host]
        result.set_exception(error)
    else:
        del _lookups[host]
        result.set_result(list(dict.fromkeys(str(record[4][0]) for record in records)))


async def look_up(host: str) -> list[str]:
    """Resolve a host to its IP addresses. Raises OSError if it has none."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    # A name that does not exist can take seconds to fail. In the event loop's few shared threads, several
    # such names would hold up the ones that do exist, so each name gets a thread of its own.
    if (result := _lookups.get(host)) is None:
        result = _lookups[host] = Future()
        result.set_running_or_notify_cancel()
        threading.Thread(target=_look_up, args=(host, result), daemon=True).start()
    return await asyncio.wrap_future(result)


async def discover(name: Address) -> list[Address]:
    """Returns one replica address for each IP address that the name resolves to."""
    hosts = await look_up(name.host)
    # A dual-stack pod has an address in each family, and must count once.
    hosts = [host for host in hosts if ":" not in host] or hosts
    return [replace(name, host=host, discover=False) for host in sorted(hosts)]
