"""Loads the configuration and the keys, and follows their files as they change."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Callable, Mapping
from pathlib import Path

from serving.catalog.documents import load_document
from serving.errors import UsageError
from serving.gateway.checks import wait_for
from serving.gateway.config import GatewayConfig, KeyConfig
from serving.gateway.keys import KEYS_VARIABLE, keys_file_of, load_keys
from serving.gateway.logs import log

ANONYMOUS_VARIABLE = "PATCHBAY_ALLOW_ANONYMOUS"
_STILL_SECONDS = 0.1


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _contents(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError:
        return None


class Settings:
    """The configuration and keys in force. `error` says why the files on disk are not."""

    def __init__(self, path: Path, host: str, environment: Mapping[str, str]) -> None:
        self._path = path
        self._host = host
        self._environment = environment
        self.keys: dict[str, KeyConfig] = {}
        self.error: str | None = None
        self.reload_due = asyncio.Event()
        text = _contents(path)
        self.config = load_document(path, GatewayConfig)
        self._keys_file = keys_file_of(self.config, environment)
        self._seen = [text, _contents(self._keys_file)]
        self.keys = self._keys_for(self.config)

    def _keys_for(self, config: GatewayConfig) -> dict[str, KeyConfig]:
        keys = load_keys(config, self._environment)
        for problem in config.unknown_models(keys):
            log("keys", "warning", problem=problem)
        allowed = self._environment.get(ANONYMOUS_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
        if keys or allowed or config.allow_anonymous:
            return keys
        if path := keys_file_of(config, self._environment):
            problem = f"{path} holds no keys"
        elif self.keys:
            problem = "This change removes the last key"
        elif not _is_loopback(self._host):
            problem = f"The gateway would listen on {self._host or 'every address'} with no API keys"
        else:
            return keys
        raise UsageError(
            f"{problem}, so anyone who can reach it could use the models. Set {KEYS_VARIABLE} or list 'keys'. "
            f"To do without keys, set 'allow-anonymous: true' or {ANONYMOUS_VARIABLE}=1."
        )

    def _read_files(self) -> list[bytes | None]:
        # Contents are compared because Kubernetes swaps a symlink further up, and editors replace the file.
        return [_contents(self._path), _contents(self._keys_file)]

    def _reload(self) -> None:
        try:
            config = load_document(self._path, GatewayConfig)
            self._keys_file = keys_file_of(config, self._environment)
            self.config, self.keys, self.error = config, self._keys_for(config), None
        except Exception as error:  # noqa: BLE001 - whatever a file holds, serving and reloading go on
            self.error = str(error) if isinstance(error, UsageError) else f"{self._path}: {type(error).__name__}"
            log("config_refused", "error", problem=self.error)
            # A mistake in the configuration must not keep a revoked key alive. One in the keys is reported above.
            with contextlib.suppress(Exception):
                self.keys = self._keys_for(self.config)
        else:
            log("config_applied", models=list(config.models), keys=list(self.keys))

    async def follow(self, apply: Callable[[], None]) -> None:
        while True:
            forced = await wait_for(self.reload_due, self.config.checks.reload_interval)
            files = self._read_files()
            if files == self._seen and not forced:
                continue
            # The first half of a file that is being written can be a valid configuration.
            await asyncio.sleep(_STILL_SECONDS)
            if files == self._read_files():
                self._seen = files
                self._reload()
                apply()
