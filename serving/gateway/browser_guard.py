"""Protects a gateway that has no API keys from cross-site requests and DNS rebinding.

With keys this is unnecessary, since another site's page has no key. Without them, the guard relies on headers that a
page cannot forge.
"""

import functools
import ipaddress
import re
import socket
from collections.abc import Mapping

from starlette.types import Scope

from serving.errors import UsageError
from serving.gateway.api.errors import ApiError
from serving.gateway.config.reloading import ORIGINS_VARIABLE, LiveConfig
from serving.gateway.config.schema import check_host
from serving.gateway.logs import log_rate_limited

HOSTS_VARIABLE = "PATCHBAY_ALLOWED_HOSTS"
# Public DNS has none of these: Compose's and Kubernetes' services, host.docker.internal, and mDNS.
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(svc|local|internal)")
_MAX_NAME_LENGTH = 260


class BrowserGuard:
    """Checks the Host, Origin and Sec-Fetch-Site headers while the gateway has no keys."""

    def __init__(self, listen_host: str, environment: Mapping[str, str]) -> None:
        address = _ip_address(listen_host)
        self._loopback_only = address.is_loopback if address else listen_host == "localhost"
        machine = socket.gethostname().lower()
        self._own_names = {listen_host.lower(), machine, machine.partition(".")[0]}
        try:
            self._default_hosts = [
                check_host(each) for each in environment.get(HOSTS_VARIABLE, "").replace(",", " ").split()
            ]
        except ValueError as error:
            raise UsageError(f"{HOSTS_VARIABLE}: {error}.") from None
        self._enabled = True
        self._origins: set[str] = set()
        self._hosts: set[str] = set()

    def configure(self, settings: LiveConfig) -> None:
        self._origins = set(settings.origins)
        self._enabled = not (settings.keys or settings.keys_required or "*" in self._origins)
        of_origins = (_parse_host(origin.partition("://")[2])[0] for origin in self._origins)
        self._hosts = {*self._own_names, *(settings.config.allowed_hosts or self._default_hosts), *of_origins}

    def check(self, scope: Scope) -> ApiError | None:
        if not self._enabled:
            return None
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host, browser = headers.get(b"host", b"")[:_MAX_NAME_LENGTH].decode("latin-1").lower(), _is_browser(headers)
        if not self._allows_host(host, browser, has_origin=b"origin" in headers):
            name = _parse_host(host)[0]
            hint = f"If that name is yours, add it to 'allowed-hosts' or {HOSTS_VARIABLE}"
            return _rejection("host_not_allowed", f"it does not answer to the name {name!r}. {hint}")
        if not browser and b"origin" not in headers:
            return None
        # Any page may link to the console, which holds no data and cannot be framed.
        if scope["path"] in ("/ui", "/ui/") and scope.get("method") == "GET" and b"origin" not in headers:
            return None
        if page := self._disallowed_origin(headers, host):
            hint = f"To allow a page, add its origin to 'cors-origins' or {ORIGINS_VARIABLE}"
            return _rejection("origin_not_allowed", f"it rejects requests from {page!r}. {hint}")
        return None

    def _allows_host(self, host: str, browser: bool, *, has_origin: bool) -> bool:
        """After DNS rebinding a page is same-origin with the gateway, and only the `Host` header reveals it."""
        name, needs_no_dns = _parse_host(host)
        if needs_no_dns or name in self._hosts or "*" in self._hosts:
            return True
        if browser:
            return False
        # Non-browser clients on other machines may use host names that the gateway cannot know.
        return bool(_PRIVATE_NAME.fullmatch(name)) or not (self._loopback_only or has_origin)

    def _disallowed_origin(self, headers: Mapping[bytes, bytes], host: str) -> str | None:
        """Returns the origin of the page that sent the request, unless it is allowed or is the gateway's own."""
        url = (headers.get(b"origin") or headers.get(b"referer", b""))[:_MAX_NAME_LENGTH].decode("latin-1").lower()
        origin, site = "/".join(url.split("/")[:3]), headers.get(b"sec-fetch-site")
        # Sec-Fetch-Site works behind a proxy that rewrites `Host`. Browsers send it only to HTTPS and localhost.
        if origin in self._origins or site in (b"same-origin", b"none"):
            return None
        if site:
            return origin or "another site"
        return origin if origin not in ("", f"http://{host}", f"https://{host}") else None


def _is_browser(headers: Mapping[bytes, bytes]) -> bool:
    """Some browsers let a page replace `User-Agent` and `Accept-Language`, but none lets it remove the latter."""
    if b"sec-fetch-site" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/"):
        return True
    # Node's fetch sends a language too, and Sec-Fetch-Mode alone, which no page can.
    return b"accept-language" in headers and b"sec-fetch-mode" not in headers


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


@functools.lru_cache(256)
def _parse_host(host: str) -> tuple[str, bool]:
    """Returns the name without its port, and whether browsers resolve it without DNS."""
    name = re.sub(r":\d*$", "", host).removesuffix(".")
    return name, name.rpartition(".")[2] == "localhost" or _ip_address(name.strip("[]")) is not None


def _rejection(code: str, reason: str) -> ApiError:
    message = f"This gateway has no API keys, so {reason}."
    log_rate_limited(code, problem=message)
    return ApiError(403, code, message)
