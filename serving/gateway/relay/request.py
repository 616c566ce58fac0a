"""The state of one HTTP request or WebSocket session, and the headers that are sent for it in each direction."""

import asyncio
import functools
import random
import re
from binascii import hexlify
from collections.abc import Awaitable
from time import monotonic
from typing import Protocol
from urllib.parse import parse_qs, quote, unquote_to_bytes

from serving.gateway.accounts.callers import Caller
from serving.gateway.api.errors import Dialect, Headers
from serving.gateway.api.routes import Route
from serving.gateway.api.usage import Usage
from serving.gateway.wire.cycle import header_pairs

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
# An allow-list, so that keys, cookies and vLLM's priority header never reach an engine.
_FORWARDED_HEADERS = frozenset(
    b"content-type accept traceparent tracestate baggage anthropic-version anthropic-beta x-session-id".split()
)
_STRIPPED_PARAMETERS = (b"api_key", b"api-key", b"key", b"access_token", b"vllm_omni_warmup")
MODEL_HEADER = b"x-patchbay-model"
MAX_TOKENS_HEADER = b"x-patchbay-max-tokens"


@functools.lru_cache(1024)
def _model_line(model: str) -> bytes:
    return b"%b: %b\r\n" % (MODEL_HEADER, quote(model, safe="/:@").encode())


def random_id() -> bytes:
    """Returns an id that is unique but predictable, so it must not be used as a secret."""
    return hexlify(random.getrandbits(128).to_bytes(16))


class BodySource(Protocol):
    """Reads a request's body into memory and charges it to the buffer budget."""

    def fetch(self) -> Awaitable[bytearray]: ...
    def parsed(self) -> None: ...
    def discard(self) -> None: ...


class RequestContext:
    def __init__(self, path: str, query: bytes, headers: Headers) -> None:
        self.started = monotonic()
        self.ended = 0.0
        self.path = path
        self.query = query
        self.headers = dict(headers)
        given = self.headers.get(b"x-request-id")
        self.id = given if given and _REQUEST_ID.fullmatch(given) else random_id()
        self.route: Route | None = None
        self.response_id: str | None = None
        """The id of the stored response in the request's path."""
        self.caller: Caller | None = None
        self.body: BodySource | None = None
        self.model = ""
        self.replica: str | None = None
        self.attempts = 0
        self.max_tokens: int | None = None
        """The output limit, if the key's budget has lowered it."""
        self.status = 0
        self.error: str | None = None
        self.ttft: float | None = None
        self.usage: Usage | None = None
        self.estimated = False
        self.metering: asyncio.Task[None] | None = None
        """The task that fetches usage from the engine. It can outlive the client's connection."""

    @property
    def dialect(self) -> Dialect:
        if self.route:
            return self.route.dialect
        return "anthropic" if b"anthropic-version" in self.headers or "/messages" in self.path else "openai"

    def query_model(self) -> str | None:
        models: list[str] = parse_qs(self.query.decode(errors="replace")).get("model", [])
        return models[-1] if models else None

    def target(self) -> bytes:
        """Returns the path and query to send upstream, without credentials or internal parameters."""
        if not self.query:
            return self.path.encode()
        pairs = self.query.split(b"&")
        kept = [pair for pair in pairs if unquote_to_bytes(pair.partition(b"=")[0]).lower() not in _STRIPPED_PARAMETERS]
        return (self.path.encode() + b"?" + b"&".join(kept)).removesuffix(b"?")

    def upstream_header_lines(self) -> bytes:
        lines = b"x-request-id: %b\r\n" % self.id
        for name in _FORWARDED_HEADERS.intersection(self.headers):
            lines += b"%b: %b\r\n" % (name, self.headers[name])
        return lines

    def response_header_lines(self) -> bytes:
        lines = b"x-request-id: %b\r\n" % self.id
        if self.dialect == "anthropic":  # Anthropic's clients read the id from this header
            lines += b"request-id: %b\r\n" % self.id
        if self.replica:
            lines += _model_line(self.model)
        if self.max_tokens:
            lines += b"%b: %d\r\n" % (MAX_TOKENS_HEADER, self.max_tokens)
        if self.caller and self.caller.limited:
            lines += self.caller.header_lines()
        return lines

    def response_headers(self) -> Headers:
        return header_pairs(self.response_header_lines())
