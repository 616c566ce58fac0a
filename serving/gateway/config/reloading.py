"""Loads the configuration and the keys, and follows their files as they change."""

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
    keys_file_of,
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
_STILL_SECONDS = 0.1
_SWITCH_SECONDS = 0.00005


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
def _short_turns() -> Iterator[None]:
    """While another thread computes, the event loop would wait 5 ms for the interpreter at every chunk."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


class LiveConfig:
    """The configuration and keys in force. `error` says why the files on disk are not."""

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
        numbered = positional_names(keys_file_of(self.config, environment), environment)
        self.positional_names = {old: new for old, new in numbered.items() if old not in self.keys}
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
        if not (place := config.store or self._environment.get(STORE_VARIABLE, "").strip()):
            return None
        try:
            return parse_store(place)
        except ValueError as error:
            raise UsageError(f"{STORE_VARIABLE}: {error}.") from None

    def _keys_for(self, config: GatewayConfig, inline: KeySource) -> dict[str, KeyConfig]:
        source = all_keys(inline, keys_file_of(config, self._environment), self._environment)
        for problem in unknown_models(source, config):
            log("keys", "warning", problem=problem)
        # An unchanged key stays the same object, so that the event loop need not look at it again.
        keys = {name: old if (old := self.keys.get(name)) and old == key else key for name, key in source.keys.items()}
        allowed = self._environment.get(ANONYMOUS_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
        if keys or allowed or config.allow_anonymous:
            return keys
        if path := keys_file_of(config, self._environment):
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
        paths = (self._path, keys_file_of(self.config, self._environment), self._proposed_keys_file)
        return [_contents(path) for path in paths]

    def _load(self) -> tuple[GatewayConfig, dict[str, KeyConfig], str | None]:
        """What to put in force, and why that is not what the files say. It runs in a thread."""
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
            raise  # No descriptor was left, which says nothing of the files.
        except Exception:  # noqa: BLE001 - no key of a file can be vouched for
            keys = dict(environment_source(self._environment).keys)
        return self.config, keys, problem.encode(errors="replace").decode()

    def _keys_still_listed(self, proposed: GatewayConfig | None) -> dict[str, KeyConfig]:
        """The keys for a refused reload: a mistake in one place must not keep alive a key removed in another."""
        environment, listing = self._environment, ListedKeys(_contents(self._path))
        inline = listing.keeping(self.config.keys)
        fixed = {**inline, **environment_source(environment).keys}
        in_force = keys_file_of(self.config, environment)
        try:
            keys = load_keys(self.config.model_copy(update={"keys": inline}), environment)
        except Exception:  # noqa: BLE001
            earlier = {name: key for name, key in self.keys.items() if name not in self.config.keys}
            keys = ListedKeys(_contents(in_force)).keeping(earlier)
        named = keys_file_of(proposed, environment) if proposed else listing.keys_file(self._path.parent)
        if named != in_force:
            self._proposed_keys_file = named
            # A file that cannot be read is most likely misspelt. One that can, or none at all, is meant.
            if (content := _contents(named)) is not None or (proposed and not named):
                keys = ListedKeys(content).keeping(keys)
        return keys | fixed

    async def _reload(self) -> None:
        with _short_turns(), gc_paused():
            self.config, self.keys, self.error = await asyncio.to_thread(self._load)
        self.keys_required = bool(self.keys or (self.error and self.keys_required))
        if self.error:
            log("config_refused", "error", problem=self.error)
        else:
            log("config_applied", models=list(self.config.models), key_count=len(self.keys))

    async def watch(self, apply: Callable[[], None]) -> None:
        while True:
            forced = await wait_for_event(self.reload_due, self.config.checks.reload_interval)
            with contextlib.suppress(OSError):  # With no descriptor to read them, the files are looked at next time.
                files = self._read_files()
                if files == self._seen and not forced:
                    continue
                # The first half of a file that is being written can be a valid configuration.
                await asyncio.sleep(_STILL_SECONDS)
                if files == self._read_files():
                    await self._reload()
                    self._seen = files
                    apply()
