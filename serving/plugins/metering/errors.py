"""The middleware's own error responses."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(status: int, code: str, message: str, param: str | None = None) -> dict[str, Any]:
    """Returns an error body that both OpenAI's and Anthropic's clients can parse."""
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"message": message, "type": kind, "param": param, "code": code}}


async def send_error(
    scope: Scope, receive: Receive, send: Send, status: int, code: str, message: str, param: str | None = None
) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})  # before the handshake, this is a 403
    else:
        headers: Mapping[str, str] = {"www-authenticate": "Bearer"} if status == 401 else {}
        await JSONResponse(error_body(status, code, message, param), status, headers)(scope, receive, send)


def error_event(path: str, status: int, code: str, message: str) -> bytes:
    """Returns the error event that ends a stream on this route."""
    body = error_body(status, code, message)
    if path.endswith("/responses"):
        body |= {"code": code, "message": message, "param": None, "sequence_number": 0}
    if path.endswith(("/responses", "/messages")):
        return f"event: error\ndata: {json.dumps(body)}\n\n".encode()
    return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()
