"""The gateway as an ASGI application: its own routes on FastAPI, and the relays beside them."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.catalog.paths import home
from serving.gateway.accounts.books import StoredBooks, open_store
from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.accounts.reports import store_error, usage_report
from serving.gateway.api.refusals import Refusal
from serving.gateway.browsers import add_console, with_cors
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.fleet.checks import drafted_by
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.pool import Pool
from serving.gateway.fleet.rosters import Fleet, spawn
from serving.gateway.fleet.supervision import follow_orders
from serving.gateway.relay.call import Call
from serving.gateway.relay.http import Relay
from serving.gateway.relay.sockets import SocketRelay
from serving.gateway.wire.strangers import Strangers
from serving.messages.supervision import SUPERVISOR_FD

_SETTLE_SECONDS = 2
_OWN_PATHS = ("/health", "/ready", "/metrics", "/status", "/usage", "/v1/models", "/ui")
_OWN_FOLDERS = ("/v1/models/", "/ui/")
_READ = ["GET", "HEAD"]


class Gateway:
    def __init__(self, settings: LiveConfig) -> None:
        self._settings = settings
        self._started = int(time.time())
        self._keyring = Keyring()
        self.strangers = Strangers()
        self._fleet = Fleet(settings.config, Metrics())
        self._books = StoredBooks(open_store(settings.store), self._keyring, home())
        self._relay = Relay(self._fleet, self._keyring, self._books)
        self._socket_relay = SocketRelay(self._fleet, self._keyring, self._books)
        self._for_pages: ASGIApp | None = None
        self._api = FastAPI(openapi_url=None, lifespan=self._lifespan, exception_handlers={Refusal: _refuse})
        self._api.add_api_route("/health", self._health, methods=_READ)
        self._api.add_api_route("/ready", self._ready, methods=_READ)
        self._api.add_api_route("/metrics", self._metrics, methods=_READ)
        self._api.add_api_route("/status", self._status, methods=_READ)
        self._api.add_api_route("/v1/models", self._models, methods=_READ)
        self._api.add_api_route("/v1/models/{name:path}", self._model, methods=_READ)
        self._api.add_api_route("/usage", self._usage, methods=_READ)
        add_console(self._api)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return (self._api if scope["type"] == "lifespan" else self._socket_relay)(scope, receive, send)
        if self._for_pages and any(name == b"origin" for name, _ in scope["headers"]):
            scope["state"]["link"].end_request()  # A preflight gets no further.
            return self._for_pages(scope, receive, send)
        return self._serve(scope, receive, send)

    def _serve(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] in _READ and (scope["path"] in _OWN_PATHS or scope["path"].startswith(_OWN_FOLDERS)):
            scope["state"]["link"].end_request()
            return self._api(scope, receive, send)
        return self._relay(scope, receive, send)

    def admits(self, headers: Mapping[bytes, bytes]) -> bool:
        return self._keyring.admits(headers)

    def _apply_settings(self) -> None:
        self._keyring.replace(self._settings.keys, required=self._settings.keys_required)
        self._books.review_keys()
        self._fleet.configure(self._settings.config)
        self._for_pages = with_cors(self._serve, origins) if (origins := self._settings.origins) else None

    def _reloaded(self) -> None:
        self._fleet.metrics.reloads["refused" if self._settings.error else "applied",] += 1
        self._apply_settings()

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self._apply_settings()
        followers = [spawn(self._settings.follow(self._reloaded))]
        if descriptor := os.environ.get(SUPERVISOR_FD):
            followers.append(spawn(follow_orders(self._fleet, int(descriptor))))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._settings.reload_due.set)
        keeper = spawn(self._books.keep())
        # What keys have spent is read first, so that a restart opens no budget.
        await asyncio.gather(self._books.flush(), self._fleet.settle(_SETTLE_SECONDS))
        yield
        for follower in followers:
            follower.cancel()
        self._fleet.close()
        # Streams that outlived the time to drain are writing their last event.
        await asyncio.sleep(0.05)
        self._relay.chores.finish()
        self._books.close()
        await keeper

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
        self._relay.chores.finish()
        metrics = self._fleet.metrics
        metrics.dropped_connections = self.strangers.dropped
        metrics.store_up, metrics.unsent_requests = not self._books.problem, self._books.ledger.unsent_requests()
        text = metrics.render(self._fleet.pools.values(), config_valid=self._settings.error is None)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _status(self, request: Request) -> Response:
        if name := request.query_params.get("drafted"):
            pool = self._fleet.find(name, self._caller(request))
            counters = await drafted_by(pool, self._fleet.config.checks.health_timeout)
            return JSONResponse({"model": pool.name, "drafted": counters})
        pools = self._fleet.usable_by(caller := self._caller(request))
        self._relay.chores.finish()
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


async def _refuse(request: Request, refusal: Refusal) -> Response:
    call = Call(request.scope)
    headers = {name.decode(): value.decode() for name, value in refusal.headers() + call.reply_headers()}
    return Response(refusal.body(call.dialect), refusal.status, headers)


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
