"""Whose a presented key is, and its limits."""

import hmac
import secrets
from collections.abc import Iterable, Mapping
from hashlib import blake2s
from time import monotonic

from serving.gateway.api.refusals import Refusal
from serving.gateway.config.schema import KeyConfig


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
