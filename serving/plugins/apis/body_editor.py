"""Edits a JSON response or an event stream on its way to the client."""

import json
from abc import ABC, abstractmethod

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from serving.plugins.apis.fields import Json


class BodyEditor(ABC):
    """An ASGI `send`. A response with an error status passes unchanged."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message = {}
        self._streamed = False
        self._pending = b""

    @abstractmethod
    def edit_whole(self, response: Json) -> None: ...

    @abstractmethod
    def edited_event(self, event: bytes) -> bytes:
        """Returns what to send in its place, with the blank line that `event` lacks."""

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
            body = b"".join(map(self.edited_event, events)) + (b"" if message.get("more_body") else self._pending)
            await self._send({**message, "body": body})
        else:
            self._pending += message.get("body", b"")
            if not message.get("more_body"):
                await self.send_whole(json.loads(self._pending))

    async def send_whole(self, response: Json) -> None:
        self.edit_whole(response)
        body = json.dumps(response).encode()
        MutableHeaders(scope=self._start)["content-length"] = str(len(body))
        await self._send(self._start)
        await self._send({"type": "http.response.body", "body": body})
