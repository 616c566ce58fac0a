"""The routes that the gateway answers itself. Each shows a caller only what its key may see."""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import Scope

from serving.gateway.accounts.books import StoredBooks
from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.accounts.reports import store_error, usage_report
from serving.gateway.api.refusals import Refusal
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.console import add_console
from serving.gateway.fleet.checks import drafted_by
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.rosters import Fleet
from serving.gateway.wire.strangers import Strangers

_PATHS = ("/health", "/ready", "/metrics", "/status", "/usage", "/v1/models", "/ui")
_FOLDERS = ("/v1/models/", "/ui/")
_READ = ["GET", "HEAD"]


def is_endpoint(scope: Scope) -> bool:
    return scope["method"] in _READ and (scope["path"] in _PATHS or scope["path"].startswith(_FOLDERS))


class Endpoints:
    """`flush_metrics` records the requests that have ended and are not in the metrics yet."""

    def __init__(
        self,
        settings: LiveConfig,
        fleet: Fleet,
        keyring: Keyring,
        books: StoredBooks,
        strangers: Strangers,
        flush_metrics: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._keyring = keyring
        self._books = books
        self._strangers = strangers
        self._flush_metrics = flush_metrics
        self._started = int(time.time())

    def add_to(self, api: FastAPI) -> None:
        api.add_api_route("/health", self._health, methods=_READ)
        api.add_api_route("/ready", self._ready, methods=_READ)
        api.add_api_route("/metrics", self._metrics, methods=_READ)
        api.add_api_route("/status", self._status, methods=_READ)
        api.add_api_route("/v1/models", self._models, methods=_READ)
        api.add_api_route("/v1/models/{name:path}", self._model, methods=_READ)
        api.add_api_route("/usage", self._usage, methods=_READ)
        add_console(api)

    def _caller(self, request: Request) -> Caller:
        return self._keyring.identify(dict(request.headers.raw))

    async def _health(self) -> Response:
        return JSONResponse({"status": "alive"})

    async def _ready(self) -> Response:
        if not any(pool.takes_requests for pool in self._fleet.pools.values()):
            raise Refusal(503, "model_unavailable", "No model can be served yet.", retry_after=5)
        return JSONResponse({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        if self._settings.config.protect_metrics:
            self._caller(request)
        self._flush_metrics()
        metrics = self._fleet.metrics
        metrics.dropped_connections = self._strangers.dropped
        metrics.store_up, metrics.unsent_requests = not self._books.problem, self._books.ledger.unsent_requests()
        text = metrics.render(self._fleet.pools.values(), config_valid=self._settings.error is None)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _status(self, request: Request) -> Response:
        if name := request.query_params.get("drafted"):
            pool = self._fleet.find(name, self._caller(request))
            counters = await drafted_by(pool, self._fleet.config.checks.health_timeout)
            return JSONResponse({"model": pool.name, "drafted": counters})
        pools = self._fleet.usable_by(caller := self._caller(request))
        self._flush_metrics()
        error = self._settings.error
        if error and len(pools) < len(self._fleet.pools):
            error = "The gateway's log has the cause."
        models = [_describe(pool) | {"traffic": self._fleet.metrics.traffic[pool.name].summary()} for pool in pools]
        return JSONResponse({"models": models, "config_error": error, "store_error": store_error(self._books, caller)})

    async def _usage(self, request: Request) -> Response:
        report = await usage_report(self._books, self._caller(request), request.query_params)
        return Response(msgspec.json.encode(report), media_type="application/json")

    async def _models(self, request: Request) -> Response:
        pools = self._fleet.usable_by(self._caller(request))
        names = [name for pool in pools if pool.takes_requests for name in (pool.name, *pool.config.adapters)]
        cards = [self._card(name, request) for name in names]
        if "anthropic-version" not in request.headers:
            return JSONResponse({"object": "list", "data": cards})
        first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
        return JSONResponse({"data": cards, "has_more": False, "first_id": first, "last_id": last})

    async def _model(self, name: str, request: Request) -> Response:
        if not name:
            return await self._models(request)
        pool = self._fleet.find(name, self._caller(request))
        if not pool.takes_requests:
            raise pool.unavailable()
        return JSONResponse(self._card(name if name in pool.config.adapters else pool.name, request))

    def _card(self, name: str, request: Request) -> dict[str, Any]:
        if "anthropic-version" not in request.headers:
            return {"id": name, "object": "model", "created": self._started, "owned_by": "patchbay"}
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        return {"id": name, "type": "model", "display_name": name, "created_at": created}


def _describe(pool: Pool) -> dict[str, Any]:
    return {
        "name": pool.name,
        "aliases": list(dict.fromkeys(pool.config.aliases)),
        "ready": bool(pool.serving),
        "guard": pool.config.guard if pool.guarded else "off",
        "queued": pool.queued,
        "unresolved": pool.unresolved,
        "replicas": [
            {
                "url": replica.url,
                "state": replica.state,
                "phase": replica.phase,
                "commit": replica.commit,
                "load": replica.load,
                "problem": replica.problem,
                "check": replica.verdict and replica.verdict._asdict(),
                "quarantine_notice": replica.quarantine_notice,
            }
            for replica in pool.replicas
        ],
    }
