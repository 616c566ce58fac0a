"""Wires the gateway's parts into one ASGI application."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Mapping

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.gateway.accounts.accounting import Accounting
from serving.gateway.accounts.callers import Keyring
from serving.gateway.accounts.client_secrets import ClientSecrets
from serving.gateway.api.errors import ApiError
from serving.gateway.browser_guard import BrowserGuard
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.cors import with_cors
from serving.gateway.endpoints import Endpoints, is_endpoint
from serving.gateway.fleet.metrics import Metrics
from serving.gateway.fleet.registry import Fleet
from serving.gateway.fleet.supervision import serve_supervisor
from serving.gateway.relay.buffers import BufferBudget
from serving.gateway.relay.dispatch import Dispatcher
from serving.gateway.relay.http import HttpRelay, request_from
from serving.gateway.relay.sessions.client_secret_route import ClientSecretRoute
from serving.gateway.relay.sessions.websocket import WebSocketRelay
from serving.gateway.tasks import spawn
from serving.gateway.wire.unauthenticated import UnauthenticatedConnections
from serving.messages.supervision import SUPERVISOR_FD

_SETTLE_SECONDS = 2


class Gateway:
    """The top-level ASGI application. It sends each request to the gateway's own endpoints or to a relay."""

    def __init__(self, settings: LiveConfig, host: str) -> None:
        self._settings = settings
        self._keyring = Keyring()
        self.unauthenticated = UnauthenticatedConnections()
        self._fleet = Fleet(settings.config, Metrics())
        self._accounting = Accounting(settings.store, self._keyring, settings.positional_names)
        self._dispatcher, buffers = Dispatcher(self._fleet, self._accounting), BufferBudget()
        # The gateways of one deployment share their engines' key, and no client has it.
        self._client_secrets = ClientSecrets(self._keyring, self._fleet.default_engine_key)
        secret_route = ClientSecretRoute(self._client_secrets, self._keyring, self._fleet)
        self._relay = HttpRelay(self._dispatcher, self._keyring, buffers, secret_route)
        self._websocket_relay = WebSocketRelay(self._dispatcher, self._keyring, buffers, self._client_secrets)
        self._browser_guard = BrowserGuard(host, os.environ)
        self._cors: ASGIApp | None = None
        self._api = FastAPI(openapi_url=None, lifespan=self._lifespan, exception_handlers={ApiError: _handle_api_error})
        endpoints = Endpoints(
            settings,
            self._fleet,
            self._keyring,
            self._accounting,
            self.unauthenticated,
            self._dispatcher.deferred.flush,
        )
        endpoints.add_to(self._api)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._api(scope, receive, send)
        if error := self._browser_guard.check(scope):
            return _reject(error, scope, receive, send)
        if scope["type"] == "websocket":
            return self._websocket_relay(scope, receive, send)
        if self._cors and any(name == b"origin" for name, _ in scope["headers"]):
            scope["state"]["connection"].end_request()  # The middleware answers a preflight by itself.
            return self._cors(scope, receive, send)
        return self._serve(scope, receive, send)

    def _serve(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if is_endpoint(scope):
            scope["state"]["connection"].end_request()
            return self._api(scope, receive, send)
        return self._relay(scope, receive, send)

    def is_authenticated(self, headers: Mapping[bytes, bytes]) -> bool:
        return self._keyring.is_authenticated(headers)

    def _apply_settings(self) -> None:
        self._keyring.replace(self._settings.keys, required=self._settings.keys_required)
        self._client_secrets.reload()
        self._accounting.resync_keys()
        self._fleet.configure(self._settings.config)
        for pool in self._fleet.pools.values():
            pool.slots.shared = sum(caller.may_use(pool.name) for caller in self._keyring.callers.values()) > 1
        self._browser_guard.configure(self._settings)
        self._cors = with_cors(self._serve, origins) if (origins := self._settings.origins) else None

    def _reloaded(self) -> None:
        self._fleet.metrics.reloads["refused" if self._settings.error else "applied",] += 1
        self._apply_settings()

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self._apply_settings()
        watchers = [spawn(self._settings.watch(self._reloaded))]
        if descriptor := os.environ.get(SUPERVISOR_FD):
            watchers.append(spawn(serve_supervisor(self._fleet, int(descriptor))))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._settings.reload_due.set)
        accounting_task = spawn(self._accounting.run())
        # Load past usage before serving, so that a restart resets no budget.
        await asyncio.gather(self._accounting.flush(), self._fleet.wait_for_first_checks(_SETTLE_SECONDS))
        yield
        for watcher in watchers:
            watcher.cancel()
        # Let streams that were cancelled at the drain timeout write their last event.
        await asyncio.sleep(0.05)
        await self._dispatcher.close()
        self._fleet.close()
        self._accounting.close()
        await accounting_task


def _error_response(error: ApiError, scope: Scope) -> Response:
    request = request_from(scope)
    headers = {name.decode(): value.decode() for name, value in error.headers() + request.response_headers()}
    return Response(error.body(request.dialect), error.status, headers)


async def _handle_api_error(request: Request, error: ApiError) -> Response:
    return _error_response(error, request.scope)


async def _reject(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Send an error for a request or WebSocket handshake that is rejected before routing."""
    connection = scope["state"]["connection"]
    if scope["type"] == "websocket":
        connection.detach()
    else:
        connection.end_request()
    await _error_response(error, scope)(scope, receive, send)
