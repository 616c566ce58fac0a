"""Edits the response objects in a reply from /v1/responses, streamed or not."""

import json
from collections.abc import Callable

from starlette.types import Send

from serving.plugins.apis.body_editor import BodyEditor
from serving.plugins.apis.fields import Json
from serving.plugins.apis.function_tools import FunctionTools

_WITH_RESPONSE = tuple(
    f"event: response.{name}\n".encode() for name in ("created", "in_progress", "completed", "incomplete", "failed")
)


class ResponseEditor(BodyEditor):
    """Calls `edit` on each response object."""

    def __init__(self, send: Send, edit: Callable[[Json], None], tools: FunctionTools | None) -> None:
        super().__init__(send)
        self._edit, self._tools = edit, tools

    def edit_whole(self, response: Json) -> None:
        if self._tools:
            response["output"] = self._tools.restore_output(response["output"])
        self._edit(response)

    def edited_event(self, raw: bytes) -> bytes:
        if not raw.startswith(b"event: response." if self._tools else _WITH_RESPONSE):
            return raw + b"\n\n"
        event = json.loads(raw.partition(b"\ndata:")[2])
        if "response" in event:
            self.edit_whole(event["response"])
        events = self._tools.restore_event(event) if self._tools else [event]
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events).encode()
