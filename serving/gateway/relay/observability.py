"""Records a finished request in the metrics and the access log."""

import re
from datetime import UTC, datetime

import msgspec

from serving.gateway.fleet.metrics import Metrics
from serving.gateway.logs import log_struct
from serving.gateway.relay.request import RequestContext

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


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


def record(request: RequestContext, metrics: Metrics, *, access_log: bool) -> None:
    seconds, route = request.ended - request.started, request.route.path if request.route else ""
    model, usage, key = request.model, request.usage, request.caller.name if request.caller else ""
    metrics.requests[route, model, key, request.status] += 1
    if request.status == 200:
        metrics.duration[model].observe(seconds)
    if usage or request.status == 200:
        metrics.traffic[model].record(usage, seconds, request.ttft)
    if request.ttft is not None:
        metrics.ttft[model].observe(request.ttft)
    if request.attempts > 1:
        metrics.retries[model,] += request.attempts - 1
    if usage:
        tokens = metrics.tokens[model, key]
        tokens[0] += usage.prompt
        tokens[1] += usage.completion
        tokens[2] += usage.cached
    if access_log:
        trace = _TRACEPARENT.match(request.headers[b"traceparent"]) if b"traceparent" in request.headers else None
        line = _AccessLine(
            datetime.now(UTC),
            "info",
            "request",
            request.id.decode(),
            trace[1].decode() if trace else None,
            route,
            model,
            key,
            request.replica,
            request.attempts,
            request.status,
            request.error,
            int(seconds * 10_000 + 0.5) / 10_000,
            usage.prompt if usage else None,
            usage.completion if usage else None,
            request.estimated,
        )
        log_struct(line)
