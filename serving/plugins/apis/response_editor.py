"""Edits the response objects in a reply from /v1/responses, streamed or not."""

import json
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from serving.plugins.apis.fields import Json
from serving.plugins.apis.function_tools import FunctionTools

_WITH_RESPONSE = tuple(
    f"event: response.{name}\n".encode() for name in ("created", "in_progress", "completed", "incomplete", "failed")
)


class ResponseEditor:
    """An ASGI `send` that calls `edit` on each response object. Errors and other events pass unchanged."""

    def __init__(self, send: Send, edit: Callable[[Json], None], tools: FunctionTools | None) -> None:
        self._send, self._edit, self._tools = send, edit, tools
        self._start: Message = {}
        self._streamed = False
        self._pending = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            self._streamed = MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream")
            if self._streamed or message["status"] != 200:
                await self._send(message)
        elif self._start["status"] != 200:
            await self._send(message)
        elif self._streamed:
            *events, self._pending = (self._pending + message.get("body", b"")).split(b"\n\n")
            body = b"".join(map(self._edited_event, events)) + (b"" if message.get("more_body") else self._pending)
            await self._send({**message, "body": body})
        else:
            self._pending += message.get("body", b"")
            if not message.get("more_body"):
                await self._send_whole(json.loads(self._pending))

    async def _send_whole(self, response: Json) -> None:
        self._edit_response(response)
        body = json.dumps(response).encode()
        MutableHeaders(scope=self._start)["content-length"] = str(len(body))
        await self._send(self._start)
        await self._send({"type": "http.response.body", "body": body})

    def _edit_response(self, response: Json) -> None:
        if self._tools:
            response["output"] = self._tools.restore_output(response["output"])
        self._edit(response)

    def _edited_event(self, raw: bytes) -> bytes:
        if not raw.startswith(b"event: response." if self._tools else _WITH_RESPONSE):
            return raw + b"\n\n"
        event = json.loads(raw.partition(b"\ndata:")[2])
        if "response" in event:
            self._edit_response(event["response"])
        events = self._tools.restore_event(event) if self._tools else [event]
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events).encode()
