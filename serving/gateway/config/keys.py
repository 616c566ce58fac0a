"""API keys: where they come from, whose a presented key is, and what it may do."""

import hmac
import math
import re
import secrets
from collections.abc import Iterable, Mapping
from hashlib import blake2s
from pathlib import Path
from time import monotonic

from serving.catalog.documents import load_document
from serving.errors import UsageError
from serving.gateway.api.refusals import Refusal
from serving.gateway.config.schema import GatewayConfig, KeyConfig, KeysFile, check_secret

KEYS_VARIABLE = "PATCHBAY_API_KEYS"
KEYS_FILE_VARIABLE = "PATCHBAY_API_KEYS_FILE"


def keys_file_of(config: GatewayConfig, environment: Mapping[str, str]) -> Path | None:
    return config.keys_file or (Path(path) if (path := environment.get(KEYS_FILE_VARIABLE)) else None)


def plain_keys(text: str, source: object) -> list[str]:
    """Keys between commas or on lines of their own."""
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    try:
        return [check_secret(word) for line in lines for word in line.split(",") if word.strip()]
    except ValueError as error:
        raise UsageError(f"{source}: {error}. Separate keys with commas or line breaks.") from None


def _numbered(keys: list[str], prefix: str) -> dict[str, KeyConfig]:
    return {f"{prefix}-{number}": KeyConfig(key=(key,)) for number, key in enumerate(dict.fromkeys(keys), 1)}


def _read_keys_file(path: Path) -> dict[str, KeyConfig]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot read the keys file {path}: {error.strerror}.") from None
    if path.suffix.lower() in (".yaml", ".yml") or re.search(r"""^\W*keys["']?\s*:""", text, re.MULTILINE):
        return load_document(path, KeysFile).keys
    return _numbered(plain_keys(text, path), "file")


def environment_keys(environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    return _numbered(plain_keys(environment.get(KEYS_VARIABLE, ""), KEYS_VARIABLE), "env")


def load_keys(config: GatewayConfig, environment: Mapping[str, str]) -> dict[str, KeyConfig]:
    """Every key by name: the configuration's, the keys file's and the environment's."""
    keys = dict(config.keys)
    sources = [environment_keys(environment)]
    if path := keys_file_of(config, environment):
        sources.append(_read_keys_file(path))
    for source in sources:
        if repeated := keys.keys() & source.keys():
            raise UsageError(f"Two keys are named '{min(repeated)}'. Rename one.")
        keys |= source
    holders: dict[str, str] = {}
    for name, key in keys.items():
        for secret in key.key:
            if (holder := holders.setdefault(secret, name)) != name:
                raise UsageError(f"The keys '{holder}' and '{name}' have the same value. Give each its own.")
    return keys


def own_key(environment: Mapping[str, str]) -> str | None:
    """For a command that runs beside the gateway: the first in the variable, else the file's that sees most models."""
    if listed := plain_keys(environment.get(KEYS_VARIABLE, ""), KEYS_VARIABLE):
        return listed[0]
    keys = _read_keys_file(Path(path)).values() if (path := environment.get(KEYS_FILE_VARIABLE)) else ()
    widest = max(keys, key=lambda key: math.inf if key.models is None else len(key.models), default=None)
    return widest.key[0] if widest else None


class Caller:
    """One key's rights and its use of them, in this process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.active = 0
        self._models: frozenset[str] | None = None
        self._per_minute: int | None = None
        self._concurrency: int | None = None
        self._allowance = float("inf")
        self._refilled = monotonic()

    def configure(self, key: KeyConfig) -> None:
        self._models = None if key.models is None else frozenset(key.models)
        self._per_minute, self._concurrency = key.requests_per_minute, key.concurrency

    def may_use(self, model: str) -> bool:
        return self._models is None or model in self._models

    def enter(self) -> None:
        """Count a request in, or refuse it. `leave` counts it out."""
        if self._concurrency and self.active >= self._concurrency:
            message = f"This key may have {self._concurrency} requests in progress at once."
            raise Refusal(429, "concurrency_limit_exceeded", message, retry_after=1)
        if self._per_minute:
            now, per_second = monotonic(), self._per_minute / 60
            self._allowance = min(self._per_minute, self._allowance + (now - self._refilled) * per_second)
            self._refilled = now
            if self._allowance < 1:
                message = f"This key may make {self._per_minute} requests a minute."
                raise Refusal(429, "rate_limit_exceeded", message, retry_after=(1 - self._allowance) / per_second)
            self._allowance -= 1
        self.active += 1

    def leave(self) -> None:
        self.active -= 1


class Keyring:
    def __init__(self) -> None:
        self._salt = secrets.token_bytes(32)
        self._anonymous = Caller("anonymous")
        self._open = True
        self._entries: dict[bytes, tuple[bytes, Caller]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def replace(self, keys: Mapping[str, KeyConfig], *, required: bool = False) -> None:
        """A name keeps its counts, so rotating a key does not reset its limits. `required` holds with no keys too."""
        self._open = not keys and not required
        callers = {caller.name: caller for _, caller in self._entries.values()}
        self._entries = {}
        for name, key in keys.items():
            caller = callers.get(name) or Caller(name)
            caller.configure(key)
            for secret in map(str.encode, key.key):
                self._entries[self._digest(secret)] = secret, caller

    def _digest(self, secret: bytes) -> bytes:
        # Looking up a salted digest takes a time that says nothing about how near a guess came.
        return blake2s(secret, key=self._salt).digest()

    def admits(self, headers: Mapping[bytes, bytes], others: Iterable[bytes] = ()) -> bool:
        try:
            self.identify(headers, others)
        except Refusal:
            return False
        return True

    def identify(self, headers: Mapping[bytes, bytes], others: Iterable[bytes] = ()) -> Caller:
        if self._open:
            return self._anonymous
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""), *others)
        for secret in offered:
            if (entry := self._entries.get(self._digest(secret))) and hmac.compare_digest(entry[0], secret):
                return entry[1]
        if any(offered):
            raise Refusal(401, "invalid_api_key", "The API key is not valid.")
        raise Refusal(401, "missing_api_key", "Send an API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
