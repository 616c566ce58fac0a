"""CORS for the origins that the operator lists."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from serving.gateway.accounts.callers import RATE_LIMIT_HEADERS
from serving.gateway.relay.request import MAX_TOKENS_HEADER, MODEL_HEADER

_EXPOSED_HEADERS = [
    b"x-request-id",
    b"request-id",
    b"retry-after",
    b"x-should-retry",
    MODEL_HEADER,
    MAX_TOKENS_HEADER,
    *RATE_LIMIT_HEADERS,
]


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=[name.decode() for name in _EXPOSED_HEADERS],
    )
