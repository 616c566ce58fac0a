"""Serves /v1/responses with storage. A follow-up reaches vLLM as a whole conversation, with its tool calls."""

import json

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import Json, RequestError, printable, string, unsupported
from serving.plugins.apis.forwarding import call, forward
from serving.plugins.apis.function_tools import FunctionTools
from serving.plugins.apis.response_editor import ResponseEditor
from serving.plugins.apis.responses import adapt_responses
from serving.plugins.apis.store import ResponseStore, StoredResponse
from serving.plugins.metering.peers import ApiServerPeers

_OWNER_HEADER = "x-patchbay-owner"
_ENDED = ("completed", "incomplete")
_FALSE = (False, 0, "false", "0", "off", "no", "f", "n")


def _not_found(response_id: str, param: str) -> RequestError:
    return RequestError(param, f"No response '{printable(response_id)}' is stored.", "response_not_found", 404)


def _is_on(value: object, *, default: bool) -> bool:
    """Reads a boolean as pydantic does."""
    return default if value is None else (value.lower() if isinstance(value, str) else value) not in _FALSE


class Conversations:
    def __init__(self, app: ASGIApp, api_servers: int) -> None:
        self._app = app
        self._store = ResponseStore()
        self.peers = ApiServerPeers(self._store, api_servers, name="responses") if api_servers > 1 else None

    async def create(self, body: Json, features: EngineFeatures, scope: Scope, receive: Receive, send: Send) -> None:
        echoed = {"instructions": body.get("instructions"), "previous_response_id": body.get("previous_response_id")}
        adapt_responses(body, features)
        background, store = _is_on(body.get("background"), default=False), _is_on(body.get("store"), default=True)
        given = body.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        turns = []
        if previous := string(body, "", "previous_response_id", ""):
            turns = await self._turns_of(previous, scope)
            if isinstance(items, list):
                body["input"] = [*(item for turn in turns for item in json.loads(turn)), *items]
        turns = [*turns, json.dumps(items)] if store else []
        body["previous_response_id"] = None
        if not background:  # vLLM's own store is unbounded.
            body["store"] = False
        tools = None
        if not features.custom_tools:
            echoed["tools"] = body.get("tools") or []
            tools = FunctionTools(body)
        owner = Headers(scope=scope).get(_OWNER_HEADER, "")

        def edit(response: Json) -> None:
            response.update(echoed, store=store)
            if background:
                self._store.add(response["id"], StoredResponse(owner=owner, turns=turns, response=None))
            elif store and response["status"] in _ENDED:
                whole = [*turns, json.dumps(response["output"])]
                stored = StoredResponse(owner=owner, turns=whole, response=json.dumps(response))
                response["store"] = self._store.add(response["id"], stored)

        await forward(self._app, json.dumps(body).encode(), scope, receive, ResponseEditor(send, edit, tools))

    async def retrieve(self, response_id: str, scope: Scope, receive: Receive, send: Send) -> None:
        stored = await self._find(response_id, scope, "response_id")
        if stored is None or stored["response"] is None:
            await self._app(scope, receive, send)
        elif _is_on(QueryParams(scope["query_string"]).get("stream"), default=False):
            raise unsupported("stream", "Only a background response can be streamed again.")
        else:
            await Response(stored["response"], media_type="application/json")(scope, receive, send)

    async def _find(self, response_id: str, scope: Scope, param: str) -> StoredResponse | None:
        """A request that names no owner holds the engine's own key, and can read every response."""
        try:
            stored = await (self.peers or self._store).find(response_id, 0)
        except OSError as error:
            raise RequestError(param, f"An API server is down: {error}", "store_unavailable", 503) from None
        if stored and Headers(scope=scope).get(_OWNER_HEADER, stored["owner"]) != stored["owner"]:
            raise _not_found(response_id, param)
        return stored

    async def _turns_of(self, response_id: str, scope: Scope) -> list[str]:
        param = "previous_response_id"
        if (stored := await self._find(response_id, scope, param)) is None:
            raise _not_found(response_id, param)
        if stored["response"] is not None:
            return stored["turns"]
        response = await call(self._app, scope, "GET", f"/v1/responses/{response_id}")
        if response.get("status") not in _ENDED:
            raise RequestError(param, f"The response in '{param}' has not completed.", "invalid_value")
        return [*stored["turns"], json.dumps(response["output"])]
