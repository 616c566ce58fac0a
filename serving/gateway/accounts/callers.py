"""Whose a presented key is, and its limits."""

import math
from collections.abc import Iterable, Mapping
from hashlib import sha256
from time import time

from serving.gateway.accounts.periods import DAY, MONTH
from serving.gateway.accounts.rate_limits import Budget, Rate
from serving.gateway.accounts.store import MAX_TOKENS, Question, Standing
from serving.gateway.api.errors import ApiError
from serving.gateway.config.schema import KeyConfig

RATE_LIMIT_HEADERS = [
    b"x-ratelimit-%b-%b" % (part, unit)
    for unit in (b"requests", b"tokens")
    for part in (b"limit", b"remaining", b"reset")
]


class Caller:
    """One key's rights and its use of them, as far as this process knows."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.active = self.active_elsewhere = 0
        self.admin = self.batch = self.limited = False
        self.weight = 1.0
        self.cache_scope = b""
        """Names its part of the engines' caches. It is empty where the gateway has no keys."""
        self.reserved = self.reserved_elsewhere = 0
        """The tokens of its budgets that requests in progress hold, in this process and in all others."""
        self.expires = math.inf
        self.budgets: list[Budget] = []
        self._models: frozenset[str] | None = None
        self._concurrency = 0
        self._requests, self._tokens = Rate("requests"), Rate("tokens")
        self._day, self._month = Budget(DAY), Budget(MONTH)
        self._token_limits: list[Rate | Budget] = []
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
        # The one that resets last comes first, so that a refusal names the time that matters.
        self.budgets = [budget for budget in (self._month, self._day) if budget.limit]
        self._token_limits = [*self.budgets, self._tokens] if self._tokens.limit else [*self.budgets]
        self.limited = bool(self._token_limits or self._requests.limit or self._concurrency)
        for allowance in (self._requests, *self._token_limits):
            if allowance.limit:
                allowance.left()  # for the headers of requests in progress

    def may_use(self, model: str) -> bool:
        return self._models is None or model in self._models

    def check_tokens(self) -> None:
        for allowance in self._token_limits:
            if allowance.left() < 1:
                raise allowance.refusal()

    def admit(self) -> None:
        """Count a request in, or refuse it. `release` counts it out."""
        spent = self._requests.limit and self._requests.left() < 1
        self.check_tokens()
        if self._concurrency and self.active + self.active_elsewhere >= self._concurrency:
            message = f"This key may have {self._concurrency} requests in progress at once."
            raise ApiError(429, "concurrency_limit_exceeded", message, retry_after=1)
        if spent:
            raise self._requests.refusal()
        if self._requests.limit:
            self._requests.level -= 1
        self.active += 1

    def release(self) -> None:
        self.active -= 1

    def spend(self, tokens: int) -> None:
        for allowance in self._token_limits:
            allowance.spend(tokens)
        self._unreported_tokens += tokens

    def header_lines(self) -> bytes:
        """OpenAI's, as of the last `admit` or `spend`. Of several limits on tokens, the one with least left."""
        lines = self._requests.header_lines() if self._requests.limit else b""
        least = None
        for allowance in self._token_limits:
            if least is None or (allowance.level < least.level and least.level >= 1):
                least = allowance
        return lines + least.header_lines() if least else lines

    def question(self, entering: int, unsent: int) -> Question:
        """Tokens that are counted but in no batch yet go as reserved, so that other gateways never miss them."""
        used, self._unreported_tokens = self._unreported_tokens, 0
        limits = (self._requests.limit, self._tokens.limit, self._concurrency, self._day.limit, self._month.limit)
        return Question(
            self.name, *limits, self.active, entering, used, min(max(0, int(self.reserved + unsent)), MAX_TOKENS)
        )

    def adopt(self, standing: Standing, day: str, unsent: Mapping[str, int]) -> None:
        """Take the store's word for that day, and add what it has not been sent: tokens by period."""
        for budget, stored in ((self._day, standing.day_tokens), (self._month, standing.month_tokens)):
            budget.set_spent(day, stored + unsent.get(day[: budget.length], 0))
        self.active_elsewhere, self.reserved_elsewhere = standing.active_elsewhere, standing.reserved_elsewhere
        if standing.requests_left is not None and self._requests.limit:
            self._requests.set(standing.requests_left)
        if standing.tokens_left is not None and self._tokens.limit:
            self._tokens.set(standing.tokens_left - self._unreported_tokens)


class Keyring:
    def __init__(self) -> None:
        self._anonymous = Caller("anonymous")
        self._anonymous.admin = True
        self._open = True
        self._by_digest: dict[bytes, Caller] = {}
        self._by_header: dict[bytes | None, Caller] = {}
        """Saves hashing a key that has been seen."""
        self.callers: dict[str, Caller] = {}

    def __bool__(self) -> bool:
        return bool(self.callers)

    def replace(self, keys: Mapping[str, KeyConfig], *, required: bool = False) -> None:
        """A name keeps its counts, so rotating a key does not reset its limits. `required` holds with no keys too."""
        self._open, self._by_header = not keys and not required, {}
        self.callers = {name: self.callers.get(name) or Caller(name) for name in keys}
        self._by_digest = {digest: self.callers[name] for name, key in keys.items() for digest in key.digests}
        for name, key in keys.items():
            self.callers[name].configure(key)

    def is_authenticated(self, headers: Mapping[bytes, bytes], others: Iterable[bytes] = ()) -> bool:
        try:
            self.authenticate(headers, others)
        except ApiError:
            return False
        return True

    def authenticate(self, headers: Mapping[bytes, bytes], others: Iterable[bytes] = ()) -> Caller:
        if self._open:
            return self._anonymous
        if (caller := self._by_header.get(headers.get(b"authorization"))) and time() < caller.expires:
            return caller
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""), *others)
        expired = False
        for secret in offered:
            # Looking up a digest takes a time that says nothing about how near a guess came.
            if secret and (caller := self._by_digest.get(sha256(secret).digest())):
                if time() < caller.expires:
                    self._by_header[b"Bearer " + secret] = caller
                    return caller
                expired = True
        if expired:
            raise ApiError(401, "expired_api_key", "The API key has expired.")
        if any(offered):
            raise ApiError(401, "invalid_api_key", "The API key is not valid.")
        raise ApiError(401, "missing_api_key", "Send an API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
