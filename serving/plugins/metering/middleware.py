"""Reads the gateway's headers, and serves /patchbay/usage/ID."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.plugins.metering.access import route_path
from serving.plugins.metering.errors import send_error
from serving.plugins.metering.meter import Meter
from serving.plugins.metering.peers import ApiServerPeers
from serving.plugins.metering.records import UsageRecords
from serving.plugins.metering.request import MeteredRequest, cache_scope, current_request

MAX_WAIT_SECONDS = 300.0
_USAGE_PATH = "/patchbay/usage/"
_ID = re.compile(r"[\w-]{1,128}", re.ASCII)
_COUNT = re.compile(r"\d{1,30}", re.ASCII)
_FORMATS = {"cache-scope": _ID, "usage-id": _ID, "token-limit": _COUNT, "sequences": _COUNT}
_AUDIO = ("/transcriptions", "/translations")
# These abort by the client's request id, or keep a query's embedding under it.
_KEYED_BY_REQUEST_ID = (*_AUDIO, "/score", "/rerank")


class MeteringMiddleware:
    def __init__(self, app: ASGIApp, api_servers: int = 1) -> None:
        self.app = app
        self._records = UsageRecords()
        self._peers = ApiServerPeers(self._records, api_servers) if api_servers > 1 else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            if self._peers:
                await self._peers.listen()
            await self.app(scope, receive, send)
        elif scope.get("method") == "GET" and route_path(scope).startswith(_USAGE_PATH):
            await self._serve_usage(scope, receive, send)
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = {name: headers[f"x-patchbay-{name}"] for name in _FORMATS if f"x-patchbay-{name}" in headers}
        if problem := self._validate(given):
            await send_error(scope, receive, send, 400, "invalid_header", problem)
            return
        cache_scope.set(given.get("cache-scope", ""))
        if "cache-scope" in given and scope["path"].endswith(_KEYED_BY_REQUEST_ID):
            unique = secrets.token_hex(8)
            chosen = headers.get("x-request-id")
            MutableHeaders(scope=scope)["x-request-id"] = f"{chosen}-{unique}" if chosen else unique
        if (usage_id := given.get("usage-id")) is None:
            current_request.set(None)
            await self.app(scope, receive, send)
            return
        limit, sequences = (int(given[name]) if name in given else None for name in ("token-limit", "sequences"))
        # Long audio is split into more prompts than the gateway can predict.
        meter = Meter(limit, None if scope["path"].endswith(_AUDIO) else sequences)
        self._records.start(usage_id, meter)
        metered = MeteredRequest(scope, receive, send, meter, lambda: self._records.finish(usage_id))
        current_request.set(metered)
        await metered.run(self.app)

    def _validate(self, given: dict[str, str]) -> str | None:
        for name, value in given.items():
            if not _FORMATS[name].fullmatch(value):
                return f"x-patchbay-{name} must match {_FORMATS[name].pattern}."
        if "usage-id" not in given:
            return "x-patchbay-token-limit needs x-patchbay-usage-id." if "token-limit" in given else None
        return "This x-patchbay-usage-id has been used." if given["usage-id"] in self._records else None

    async def _serve_usage(self, scope: Scope, receive: Receive, send: Send) -> None:
        usage_id = route_path(scope).removeprefix(_USAGE_PATH)
        try:
            wait = float(QueryParams(scope["query_string"]).get("wait", "0"))
        except ValueError:
            wait = -1
        if not wait >= 0 or not _ID.fullmatch(usage_id):
            await send_error(scope, receive, send, 400, "invalid_request", f"Ask for {_USAGE_PATH}ID?wait=SECONDS.")
            return
        try:
            usage = await (self._peers or self._records).find(usage_id, min(wait, MAX_WAIT_SECONDS))
        except OSError as error:
            await send_error(scope, receive, send, 503, "usage_unavailable", f"An API server is down: {error}")
            return
        if usage is None:
            await send_error(scope, receive, send, 404, "unknown_usage_id", "No request had this usage id.")
        else:
            await JSONResponse(usage)(scope, receive, send)
