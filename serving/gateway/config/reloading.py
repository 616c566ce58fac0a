"""Loads the configuration and the keys, and reloads them when their files change."""

import asyncio
import contextlib
import ipaddress
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from serving.catalog.documents import gc_paused
from serving.errors import UsageError
from serving.gateway.config.keys import (
    KEYS_VARIABLE,
    KeySource,
    all_keys,
    environment_source,
    keys_file_path,
    load_config,
    load_keys,
    positional_names,
    unknown_models,
)
from serving.gateway.config.revocation import ListedKeys
from serving.gateway.config.schema import GatewayConfig, KeyConfig, check_origin, parse_store
from serving.gateway.logs import log
from serving.gateway.wire.deadline import wait_for_event
from serving.gateway.wire.unauthenticated import OUT_OF_DESCRIPTORS

ANONYMOUS_VARIABLE = "PATCHBAY_ALLOW_ANONYMOUS"
STORE_VARIABLE = "PATCHBAY_STORE"
ORIGINS_VARIABLE = "PATCHBAY_CORS_ORIGINS"
_DEBOUNCE_SECONDS = 0.1
_GIL_SWITCH_SECONDS = 0.00005


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _contents(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in OUT_OF_DESCRIPTORS:
            raise
        return None


@contextlib.contextmanager
def _short_switch_interval() -> Iterator[None]:
    """Shorten the GIL switch interval, or the event loop would wait 5 ms per chunk while a thread parses."""
    previous = sys.getswitchinterval()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous)


class LiveConfig:
    """The configuration and keys in effect. `error` says why the files on disk were rejected."""

    def __init__(self, path: Path, host: str, environment: Mapping[str, str]) -> None:
        self._path = path
        self._host = host
        self._environment = environment
        self.keys: dict[str, KeyConfig] = {}
        self.keys_required = False
        self.error: str | None = None
        self.reload_due = asyncio.Event()
        text = _contents(path)
        self.config, inline = load_config(path)
        self._proposed_keys_file: Path | None = None
        self._seen = [text, *self._read_files()[1:]]
        self.keys = self._keys_for(self.config, inline)
        self.keys_required = bool(self.keys)
        positional = positional_names(keys_file_path(self.config, environment), environment)
        self.positional_names = {old: new for old, new in positional.items() if old not in self.keys}
        self.store = self._store_for(self.config)
        try:
            self._origins = [
                check_origin(each) for each in environment.get(ORIGINS_VARIABLE, "").replace(",", " ").split()
            ]
        except ValueError as error:
            raise UsageError(f"{ORIGINS_VARIABLE}: {error}.") from None

    @property
    def origins(self) -> list[str]:
        return list(self.config.cors_origins) or self._origins

    def _store_for(self, config: GatewayConfig) -> str | Path | None:
        if not (location := config.store or self._environment.get(STORE_VARIABLE, "").strip()):
            return None
        try:
            return parse_store(location)
        except ValueError as error:
            raise UsageError(f"{STORE_VARIABLE}: {error}.") from None

    def _keys_for(self, config: GatewayConfig, inline: KeySource) -> dict[str, KeyConfig]:
        source = all_keys(inline, keys_file_path(config, self._environment), self._environment)
        for problem in unknown_models(source, config):
            log("keys", "warning", problem=problem)
        # An unchanged key stays the same object, so that the event loop need not look at it again.
        keys = {name: old if (old := self.keys.get(name)) and old == key else key for name, key in source.keys.items()}
        allowed = self._environment.get(ANONYMOUS_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
        if keys or allowed or config.allow_anonymous:
            return keys
        if path := keys_file_path(config, self._environment):
            problem = f"{path} holds no keys"
        elif self.keys_required:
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
        paths = (self._path, keys_file_path(self.config, self._environment), self._proposed_keys_file)
        return [_contents(path) for path in paths]

    def _load(self) -> tuple[GatewayConfig, dict[str, KeyConfig], str | None]:
        """Returns the configuration and keys to apply, and the error if the files were rejected. Runs in a thread."""
        proposed = self._proposed_keys_file = None
        try:
            proposed, inline = load_config(self._path)
            keys = self._keys_for(proposed, inline)
            if self._store_for(proposed) != self.store:
                log("store", "warning", problem="The new 'store' takes effect when the gateway is restarted.")
            return proposed, keys, None
        except Exception as error:  # noqa: BLE001 - whatever a file holds, serving and reloading go on
            problem = str(error) if isinstance(error, UsageError) else f"{self._path}: {type(error).__name__}"
        try:
            keys = self._keys_still_listed(proposed)
        except OSError:
            raise  # Out of file descriptors, which says nothing about the files.
        except Exception:  # noqa: BLE001 - fail closed: keep no key that came from a file
            keys = dict(environment_source(self._environment).keys)
        return self.config, keys, problem.encode(errors="replace").decode()

    def _keys_still_listed(self, proposed: GatewayConfig | None) -> dict[str, KeyConfig]:
        """Returns the keys to keep after a rejected reload, so that an unrelated error keeps no removed key valid."""
        environment, listed = self._environment, ListedKeys(_contents(self._path))
        inline = listed.filter(self.config.keys)
        fixed = {**inline, **environment_source(environment).keys}
        current_file = keys_file_path(self.config, environment)
        try:
            keys = load_keys(self.config.model_copy(update={"keys": inline}), environment)
        except Exception:  # noqa: BLE001
            earlier = {name: key for name, key in self.keys.items() if name not in self.config.keys}
            keys = ListedKeys(_contents(current_file)).filter(earlier)
        new_file = keys_file_path(proposed, environment) if proposed else listed.keys_file(self._path.parent)
        if new_file != current_file:
            self._proposed_keys_file = new_file
            # An unreadable path is most likely a typo. A readable file, or no file at all, is intended.
            if (content := _contents(new_file)) is not None or (proposed and not new_file):
                keys = ListedKeys(content).filter(keys)
        return keys | fixed

    async def _reload(self) -> None:
        with _short_switch_interval(), gc_paused():
            self.config, self.keys, self.error = await asyncio.to_thread(self._load)
        self.keys_required = bool(self.keys or (self.error and self.keys_required))
        if self.error:
            log("config_refused", "error", problem=self.error)
        else:
            log("config_applied", models=list(self.config.models), key_count=len(self.keys))

    async def watch(self, apply: Callable[[], None]) -> None:
        """Poll the files, and reload on a change or on `reload_due`. Calls `apply` after each reload."""
        while True:
            forced = await wait_for_event(self.reload_due, self.config.checks.reload_interval)
            with contextlib.suppress(OSError):  # Out of file descriptors: try again at the next poll.
                files = self._read_files()
                if files == self._seen and not forced:
                    continue
                # The first half of a file that is being written can be a valid configuration.
                await asyncio.sleep(_DEBOUNCE_SECONDS)
                if files == self._read_files():
                    await self._reload()
                    self._seen = files
                    apply()
