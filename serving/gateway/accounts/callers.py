"""Authenticates API keys and enforces each key's limits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from time import time

from serving.gateway.accounts.periods import DAY, MONTH
from serving.gateway.accounts.rate_limits import Budget, RateLimit
from serving.gateway.accounts.store import MAX_TOKENS, LimitQuery, LimitState
from serving.gateway.api.errors import ApiError
from serving.gateway.config.schema import KeyConfig

RATE_LIMIT_HEADERS = [
    b"x-ratelimit-%b-%b" % (part, unit)
    for unit in (b"requests", b"tokens")
    for part in (b"limit", b"remaining", b"reset")
]


class Caller:
    """One API key's permissions, limits and usage, as this process knows them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.active = self.active_elsewhere = 0
        self.admin = self.batch = self.limited = False
        self.weight = 1.0
        self.cache_scope = b""
        """Identifies its partition of the engines' prefix and media caches. Empty if the gateway has no keys."""
        self.reserved = self.reserved_elsewhere = 0
        """Budget tokens reserved by in-flight requests, in this process and in all other gateways."""
        self.expires = math.inf
        self.budgets: list[Budget] = []
        self._models: frozenset[str] | None = None
        self._concurrency = 0
        self._requests, self._tokens = RateLimit("requests"), RateLimit("tokens")
        self._day, self._month = Budget(DAY), Budget(MONTH)
        self._token_limits: list[RateLimit | Budget] = []
        self._unreported_tokens = 0

    def configure(self, key: KeyConfig) -> None:
        self._models = None if key.models is None else frozenset(key.models)
        self.admin, self.batch, self.weight = key.admin, key.batch, key.weight
        owner = f"group:{key.cache_group}" if key.cache_group else f"key:{self.name}"
        self.cache_scope = sha256(owner.encode(errors="surrogatepass")).hexdigest()[:32].encode()
        self.expires = key.expires.timestamp() if key.expires else math.inf
        self._concurrency = key.concurrency or 0
        self._requests.limit, self._tokens.limit = key.requests_per_minute or 0, key.tokens_per_minute or 0
        self._day.limit, self._month.limit = key.tokens_per_day or 0, key.tokens_per_month or 0
        # The budget that resets last comes first, so that a 429 gives the later reset time.
        self.budgets = [budget for budget in (self._month, self._day) if budget.limit]
        self._token_limits = [*self.budgets, self._tokens] if self._tokens.limit else [*self.budgets]
        self.limited = bool(self._token_limits or self._requests.limit or self._concurrency)
        for limit in (self._requests, *self._token_limits):
            if limit.limit:
                limit.left()  # Updates `level` for the response headers of in-flight requests.

    def may_use(self, model: str) -> bool:
        return self._models is None or model in self._models

    def check_tokens(self) -> None:
        """Raise a 429 if a budget or the token rate limit is used up."""
        for limit in self._token_limits:
            if limit.left() < 1:
                raise limit.error()

    def admit(self) -> None:
        """Count a new request against the limits, or raise a 429. Call `release` when it ends."""
        rate_limited = self._requests.limit and self._requests.left() < 1
        self.check_tokens()
        if self._concurrency and self.active + self.active_elsewhere >= self._concurrency:
            message = f"This key may have {self._concurrency} requests in progress at once."
            raise ApiError(429, "concurrency_limit_exceeded", message, retry_after=1)
        if rate_limited:
            raise self._requests.error()
        if self._requests.limit:
            self._requests.level -= 1
        self.active += 1

    def release(self) -> None:
        self.active -= 1

    def spend(self, tokens: int) -> None:
        for limit in self._token_limits:
            limit.spend(tokens)
        self._unreported_tokens += tokens

    def header_lines(self) -> bytes:
        """OpenAI's x-ratelimit headers as of the last `admit` or `spend`, with the tightest of the token limits."""
        lines = self._requests.header_lines() if self._requests.limit else b""
        tightest = None
        for limit in self._token_limits:
            if tightest is None or (limit.level < tightest.level and tightest.level >= 1):
                tightest = limit
        return lines + tightest.header_lines() if tightest else lines

    def limit_query(self, entering: int, unsent: int) -> LimitQuery:
        """Build this key's part of a sync.

        `unsent` tokens are counted but not in a batch yet. They are reported as reserved, so that other gateways never
        miss them.
        """
        used, self._unreported_tokens = self._unreported_tokens, 0
        limits = (self._requests.limit, self._tokens.limit, self._concurrency, self._day.limit, self._month.limit)
        return LimitQuery(
            self.name, *limits, self.active, entering, used, min(max(0, int(self.reserved + unsent)), MAX_TOKENS)
        )

    def apply_state(self, state: LimitState, day: str, unsent: Mapping[str, int]) -> None:
        """Set the limits from the store's state for `day`, plus the `unsent` tokens of each period."""
        for budget, stored in ((self._day, state.day_tokens), (self._month, state.month_tokens)):
            budget.set_spent(day, stored + unsent.get(day[: budget.length], 0))
        self.active_elsewhere, self.reserved_elsewhere = state.active_elsewhere, state.reserved_elsewhere
        if state.requests_left is not None and self._requests.limit:
            self._requests.set(state.requests_left)
        if state.tokens_left is not None and self._tokens.limit:
            self._tokens.set(state.tokens_left - self._unreported_tokens)


def offered_secrets(headers: Mapping[bytes, bytes]) -> tuple[bytes, bytes]:
    """Returns the bearer token and the `x-api-key`. A missing one is empty."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")


def _invalid_key() -> ApiError:
    return ApiError(401, "invalid_api_key", "The API key is not valid.")


def _expired_key() -> ApiError:
    return ApiError(401, "expired_api_key", "The API key has expired.")


class Keyring:
    """The callers of all configured keys."""

    def __init__(self) -> None:
        self._anonymous = Caller("anonymous")
        self._anonymous.admin = True
        self._allow_anonymous = True
        self._by_digest: dict[bytes, Caller] = {}
        self._by_header: dict[bytes | None, Caller] = {}
        """Authorization headers that were valid before, so that a key is not hashed on every request."""
        self.callers: dict[str, Caller] = {}

    def __bool__(self) -> bool:
        return bool(self.callers)

    def replace(self, keys: Mapping[str, KeyConfig], *, required: bool = False) -> None:
        """Set the keys. With `required`, an empty set rejects every request.

        Usage stays with a name, so rotating a key does not reset its limits.
        """
        self._allow_anonymous, self._by_header = not keys and not required, {}
        self.callers = {name: self.callers.get(name) or Caller(name) for name in keys}
        self._by_digest = {digest: self.callers[name] for name, key in keys.items() for digest in key.digests}
        for name, key in keys.items():
            self.callers[name].configure(key)

    def is_authenticated(self, headers: Mapping[bytes, bytes], other_secrets: Iterable[bytes] = ()) -> bool:
        try:
            self.authenticate(headers, other_secrets)
        except ApiError:
            return False
        return True

    def authenticate(self, headers: Mapping[bytes, bytes], other_secrets: Iterable[bytes] = ()) -> Caller:
        """Returns the caller whose key is in the headers or in `other_secrets`, or raises a 401."""
        if self._allow_anonymous:
            return self._anonymous
        if (caller := self._by_header.get(headers.get(b"authorization"))) and time() < caller.expires:
            return caller
        secret = self._valid_secret((*offered_secrets(headers), *other_secrets))
        caller = self._by_header[b"Bearer " + secret] = self._by_digest[sha256(secret).digest()]
        return caller

    @property
    def digests(self) -> Iterable[bytes]:
        """The digest of every key. The anonymous caller's is empty."""
        return [b""] if self._allow_anonymous else self._by_digest.keys()

    def digest_in(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Returns the digest of the key that `authenticate` accepts."""
        return b"" if self._allow_anonymous else sha256(self._valid_secret(offered_secrets(headers))).digest()

    def caller_with(self, digest: bytes | None) -> Caller:
        """Like `authenticate`, for a key that is known only by its digest."""
        if self._allow_anonymous:
            return self._anonymous
        if not (caller := self._by_digest.get(digest or b"")):
            raise _invalid_key()
        if time() >= caller.expires:
            raise _expired_key()
        return caller

    def _valid_secret(self, offered: Sequence[bytes]) -> bytes:
        expired = False
        for secret in offered:
            # The lookup is by digest, so its timing leaks nothing about the secret.
            if secret and (caller := self._by_digest.get(sha256(secret).digest())):
                if time() < caller.expires:
                    return secret
                expired = True
        if expired:
            raise _expired_key()
        if any(offered):
            raise _invalid_key()
        raise ApiError(401, "missing_api_key", "Send an API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
