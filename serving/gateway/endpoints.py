"""The routes that the gateway serves itself. Each shows a caller only what its key may see."""

import time
from collections import defaultdict
from collections.abc import Callable
from hmac import compare_digest
from typing import Any, NamedTuple

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import Scope

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Caller, Keyring, offered_secrets
from serving.gateway.accounts.reports import store_error, store_warning, usage_report
from serving.gateway.api.answers import GuardVerdict
from serving.gateway.api.counters import SpecDecodeCounters
from serving.gateway.api.errors import ApiError
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.config.schema import secret_from_environment
from serving.gateway.console import add_console
from serving.gateway.fleet.engine_metrics import fetch_spec_decode_counters
from serving.gateway.fleet.metrics import replica_names
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.registry import Fleet
from serving.gateway.fleet.replica import Replica
from serving.gateway.throttle import Throttle
from serving.gateway.wire.unauthenticated import UnauthenticatedConnections

METRICS_KEY_VARIABLE = "PATCHBAY_METRICS_KEY"
_PATHS = ("/health", "/ready", "/metrics", "/status", "/usage", "/v1/models", "/ui")
_PATH_PREFIXES = ("/v1/models/", "/ui/")
_READ_METHODS = ["GET", "HEAD"]
_REDACTED = "The gateway's log has the cause, and an admin key sees it."
_SPEC_DECODE_READ_PAUSE = 0.5


class _View(NamedTuple):
    """What a caller may see. Callers with the same view get the same reports."""

    models: tuple[str, ...]
    admin: bool


def is_endpoint(scope: Scope) -> bool:
    return scope["method"] in _READ_METHODS and (scope["path"] in _PATHS or scope["path"].startswith(_PATH_PREFIXES))


class Endpoints:
    """The handlers of the health, metrics, status, usage and model list routes.

    `flush_metrics` records the requests that have ended and are not in the metrics yet.
    """

    def __init__(
        self,
        settings: LiveConfig,
        fleet: Fleet,
        keyring: Keyring,
        accounting: Accounting,
        unauthenticated: UnauthenticatedConnections,
        flush_metrics: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._keyring = keyring
        self._accounting = accounting
        self._unauthenticated = unauthenticated
        self._flush_metrics = flush_metrics
        self._started = int(time.time())
        self._metrics_key = secret_from_environment(METRICS_KEY_VARIABLE)
        self._scrapes: defaultdict[_View, Throttle[bytes]] = defaultdict(Throttle)
        self._statuses: defaultdict[_View, Throttle[bytes]] = defaultdict(Throttle)
        self._spec_decode_reads: defaultdict[str, Throttle[SpecDecodeCounters | None]] = defaultdict(
            lambda: Throttle(_SPEC_DECODE_READ_PAUSE)
        )

    def add_to(self, api: FastAPI) -> None:
        api.add_api_route("/health", self._health, methods=_READ_METHODS)
        api.add_api_route("/ready", self._ready, methods=_READ_METHODS)
        api.add_api_route("/metrics", self._metrics, methods=_READ_METHODS)
        api.add_api_route("/status", self._status, methods=_READ_METHODS)
        api.add_api_route("/v1/models", self._models, methods=_READ_METHODS)
        api.add_api_route("/v1/models/{name:path}", self._model, methods=_READ_METHODS)
        api.add_api_route("/usage", self._usage, methods=_READ_METHODS)
        add_console(api)

    def _caller(self, request: Request) -> Caller:
        return self._keyring.authenticate(dict(request.headers.raw))

    async def _health(self) -> Response:
        return JSONResponse({"status": "alive"})

    async def _ready(self) -> Response:
        if not any(pool.accepts_requests for pool in self._fleet.pools.values()):
            raise ApiError(503, "model_unavailable", "No model can be served yet.", retry_after=5)
        return JSONResponse({"status": "ready"})

    def _view(self, caller: Caller) -> _View:
        return _View(tuple(pool.name for pool in self._fleet.usable_by(caller)), caller.admin)

    def _pools(self, view: _View) -> list[Pool]:
        return [self._fleet.pools[name] for name in view.models if name in self._fleet.pools]

    def _scraper_view(self, request: Request) -> _View:
        token, _ = offered_secrets(dict(request.headers.raw))
        if self._metrics_key and compare_digest(token, self._metrics_key.encode()):
            return _View(tuple(self._fleet.pools), admin=True)
        try:
            return self._view(self._caller(request))
        except ApiError:
            if self._settings.config.protect_metrics:
                raise
            return _View(tuple(self._fleet.pools), admin=False)

    async def _metrics(self, request: Request) -> Response:
        view = self._scraper_view(request)
        text = await self._scrapes[view].run(lambda: self._render_metrics(view))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _render_metrics(self, view: _View) -> bytes:
        self._flush_metrics()
        metrics = self._fleet.metrics
        metrics.dropped_connections = self._unauthenticated.dropped
        metrics.store_up, metrics.unsent_requests = (
            not self._accounting.problem,
            self._accounting.ledger.unsent_requests(),
        )
        return await metrics.render(self._pools(view), detailed=view.admin, config_valid=self._settings.error is None)

    async def _status(self, request: Request) -> Response:
        caller = self._caller(request)
        if name := request.query_params.get("drafted"):
            pool, timeout = self._fleet.find(name, caller), self._fleet.config.checks.health_timeout
            counters = await self._spec_decode_reads[pool.name].run(lambda: fetch_spec_decode_counters(pool, timeout))
            return JSONResponse({"model": pool.name, "drafted": counters})
        view = self._view(caller)
        report = await self._statuses[view].run(lambda: self._render_status(view, caller))
        return Response(report, media_type="application/json")

    async def _render_status(self, view: _View, caller: Caller) -> bytes:
        self._flush_metrics()
        traffic, error = self._fleet.metrics.traffic, self._settings.error
        report = {
            "models": [
                _describe(pool, view.admin) | {"traffic": traffic[pool.name].summary()} for pool in self._pools(view)
            ],
            "config_error": error and (error if view.admin else _REDACTED),
            "store_error": store_error(self._accounting, caller),
            "store_warning": store_warning(self._accounting, caller),
        }
        return msgspec.json.encode(report)

    async def _usage(self, request: Request) -> Response:
        report = await usage_report(self._accounting, self._caller(request), request.query_params)
        return Response(msgspec.json.encode(report), media_type="application/json")

    async def _models(self, request: Request) -> Response:
        pools = self._fleet.usable_by(self._caller(request))
        serving = [pool for pool in pools if pool.accepts_requests]
        entries = [
            self._model_entry(name, pool, request) for pool in serving for name in (pool.name, *pool.config.adapters)
        ]
        if "anthropic-version" not in request.headers:
            return JSONResponse({"object": "list", "data": entries})
        first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
        return JSONResponse({"data": entries, "has_more": False, "first_id": first, "last_id": last})

    async def _model(self, name: str, request: Request) -> Response:
        if not name:
            return await self._models(request)
        pool = self._fleet.find(name, self._caller(request))
        if not pool.accepts_requests:
            raise pool.unavailable()
        return JSONResponse(self._model_entry(name if name in pool.config.adapters else pool.name, pool, request))

    def _model_entry(self, name: str, pool: Pool, request: Request) -> dict[str, Any]:
        # A request can go to any serving replica, so report the smallest. If none serves, use their last known values.
        length = min(filter(None, (each.max_model_len for each in pool.serving or pool.replicas)), default=None)
        if "anthropic-version" not in request.headers:
            return {
                "id": name,
                "object": "model",
                "created": self._started,
                "owned_by": "patchbay",
                "max_model_len": length,
            }
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        return {"id": name, "type": "model", "display_name": name, "created_at": created, "max_input_tokens": length}


def _describe(pool: Pool, admin: bool) -> dict[str, Any]:
    names = replica_names(pool)
    describe_replica = _detailed_replica if admin else _redacted_replica
    # A recipe's checkpoint is an alias, and can be a folder.
    aliases = [alias for alias in pool.config.aliases if admin or not alias.startswith(("/", "~", "."))]
    return {
        "name": pool.name,
        "aliases": list(dict.fromkeys(aliases)),
        "ready": bool(pool.serving),
        "guard": pool.config.guard if pool.guarded else "off",
        "queued": pool.queued,
        "unresolved": pool.unresolved if admin else [],
        "replicas": [describe_replica(replica, names[replica]) for replica in pool.replicas],
    }


def _redacted_replica(replica: Replica, name: str) -> dict[str, Any]:
    """Describe a replica without its address, or any text from an engine, a file or the operating system."""
    return {
        "name": name,
        "url": name,
        "state": replica.state,
        "phase": replica.phase and replica.phase.partition(":")[0],
        "commit": replica.commit,
        "load": replica.load,
        "problem": replica.problem and _REDACTED,
        "check": replica.verdict and GuardVerdict(replica.verdict.outcome)._asdict(),
        "quarantine_notice": replica.quarantine_notice and _REDACTED,
    }


def _detailed_replica(replica: Replica, name: str) -> dict[str, Any]:
    return _redacted_replica(replica, name) | {
        "url": replica.url,
        "phase": replica.phase,
        "problem": replica.problem,
        "check": replica.verdict and replica.verdict._asdict(),
        "quarantine_notice": replica.quarantine_notice,
    }
