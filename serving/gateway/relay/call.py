"""One request: what came in, what is passed on, and the record that it leaves."""

import functools
import random
import re
from binascii import hexlify
from datetime import UTC, datetime
from time import monotonic
from urllib.parse import parse_qs, quote, unquote_to_bytes

import msgspec
from starlette.types import Scope

from serving.gateway.accounts.callers import Caller
from serving.gateway.api.refusals import Dialect, Headers
from serving.gateway.api.routes import Route
from serving.gateway.api.usage import Usage
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.logs import log_struct
from serving.gateway.wire.cycle import header_pairs

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
# An allow-list keeps back keys and cookies, and the headers with which a caller could jump vLLM's queue.
_FORWARDED = frozenset(
    b"content-type accept traceparent tracestate baggage anthropic-version anthropic-beta x-session-id".split()
)
_WITHHELD_PARAMETERS = (b"api_key", b"api-key", b"key", b"access_token", b"vllm_omni_warmup")
MODEL_HEADER = b"x-patchbay-model"


@functools.lru_cache(1024)
def _model_line(model: str) -> bytes:
    return b"%b: %b\r\n" % (MODEL_HEADER, quote(model, safe="/:@").encode())


class _AccessLine(msgspec.Struct, gc=False):
    time: datetime
    level: str
    event: str
    request_id: str
    trace_id: str | None
    route: str
    model: str
    key: str
    replica: str | None
    attempts: int
    status: int
    error: str | None
    seconds: float
    prompt_tokens: int | None
    completion_tokens: int | None
    estimated: bool


class Call:
    def __init__(self, scope: Scope) -> None:
        self.started = monotonic()
        self.ended = 0.0
        self.path: str = scope["path"]
        self.query: bytes = scope["query_string"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id")
        self.id = given if given and _REQUEST_ID.fullmatch(given) else hexlify(random.getrandbits(128).to_bytes(16))
        self.route: Route | None = None
        self.key = self.model = ""
        self.replica: str | None = None
        self.attempts = 0
        self.status = 0
        self.error: str | None = None
        self.first_token: float | None = None
        self.usage: Usage | None = None
        self.estimated = False
        self.caller: Caller | None = None

    @property
    def dialect(self) -> Dialect:
        if self.route:
            return self.route.dialect
        return "anthropic" if b"anthropic-version" in self.headers or "/messages" in self.path else "openai"

    def query_model(self) -> str | None:
        models: list[str] = parse_qs(self.query.decode(errors="replace")).get("model", [])
        return models[-1] if models else None

    def target(self) -> bytes:
        """The path and query for the engine."""
        if not self.query:
            return self.path.encode()
        pairs = self.query.split(b"&")
        kept = [pair for pair in pairs if unquote_to_bytes(pair.partition(b"=")[0]).lower() not in _WITHHELD_PARAMETERS]
        return (self.path.encode() + b"?" + b"&".join(kept)).removesuffix(b"?")

    def engine_lines(self) -> bytes:
        lines = b"x-request-id: %b\r\n" % self.id
        for name in _FORWARDED.intersection(self.headers):
            lines += b"%b: %b\r\n" % (name, self.headers[name])
        return lines

    def reply_lines(self) -> bytes:
        lines = b"x-request-id: %b\r\n" % self.id
        if self.dialect == "anthropic":  # whose clients look for the id under another name
            lines += b"request-id: %b\r\n" % self.id
        if self.replica:
            lines += _model_line(self.model)
        if self.caller and self.caller.limited:
            lines += self.caller.header_lines()
        return lines

    def engine_headers(self) -> Headers:
        return header_pairs(self.engine_lines())

    def reply_headers(self) -> Headers:
        return header_pairs(self.reply_lines())

    def record(self, metrics: Metrics, *, access_log: bool) -> None:
        seconds, route = (self.ended or monotonic()) - self.started, self.route.path if self.route else ""
        model, usage = self.model, self.usage
        metrics.requests[route, model, self.key, self.status] += 1
        if self.status == 200:
            metrics.duration[model].observe(seconds)
        if usage or self.status == 200:
            metrics.traffic[model].note(usage, seconds, self.first_token)
        if self.first_token is not None:
            metrics.first_token[model].observe(self.first_token)
        if self.attempts > 1:
            metrics.retries[model,] += self.attempts - 1
        if usage:
            tokens = metrics.tokens[model, self.key]
            tokens[0] += usage.prompt
            tokens[1] += usage.completion
            tokens[2] += usage.cached
        if access_log:
            trace = _TRACEPARENT.match(self.headers[b"traceparent"]) if b"traceparent" in self.headers else None
            line = _AccessLine(
                datetime.now(UTC),
                "info",
                "request",
                self.id.decode(),
                trace[1].decode() if trace else None,
                route,
                model,
                self.key,
                self.replica,
                self.attempts,
                self.status,
                self.error,
                int(seconds * 10_000 + 0.5) / 10_000,
                usage.prompt if usage else None,
                usage.completion if usage else None,
                self.estimated,
            )
            log_struct(line)
