"""The allow-list: the only routes of an engine that a client can reach."""

import re
from dataclasses import dataclass
from typing import Literal

from serving.gateway.api.errors import ApiError, Dialect


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    method: str = "POST"
    body: Literal["json", "multipart"] | None = "json"
    dialect: Dialect = "openai"
    generates: bool = False
    """The route generates text, and its prompt may be in a replica's prefix cache."""
    last_event: re.Pattern[bytes] | None = None
    """Matches the event that terminates a complete stream."""
    pools: bool = False
    """It is a pooling route, which returns embeddings or scores."""


def line_start_pattern(word: bytes, rest: bytes = b"") -> re.Pattern[bytes]:
    """Like `^word` in multiline mode, but many times faster: `re` can skip ahead only to a literal prefix."""
    return re.compile(rb"%b(?<![^\n]%b)%b" % (word, word, rest))


_DONE = line_start_pattern(b"data:", rb" ?\[DONE\]")
_MESSAGE_STOP = line_start_pattern(b"event:", rb" ?message_stop")
_RESPONSE_END = line_start_pattern(b"event:", rb" ?response\.(completed|incomplete|failed)")

CHAT = Route("/v1/chat/completions", generates=True, last_event=_DONE)
COMPLETIONS = Route("/v1/completions", generates=True, last_event=_DONE)
RESPONSES = Route("/v1/responses", dialect="responses", generates=True, last_event=_RESPONSE_END)
CLIENT_SECRETS = Route("/v1/realtime/client_secrets")
REALTIME = Route("/v1/realtime", "GET", body=None)
_RETRIEVE = Route("/v1/responses/{id}", "GET", body=None, dialect="responses", last_event=_RESPONSE_END)
_CANCEL = Route("/v1/responses/{id}/cancel", body=None, dialect="responses")

# vllm-omni's image and video routes are left out on purpose: they fetch URLs without regard to the allowed domains.
_FIXED = {
    route.path: route
    for route in (
        CHAT,
        RESPONSES,
        COMPLETIONS,
        CLIENT_SECRETS,
        Route("/v1/messages", dialect="anthropic", generates=True, last_event=_MESSAGE_STOP),
        Route("/v1/messages/count_tokens", dialect="anthropic"),
        *(Route(path, pools=True) for path in ("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score")),
        *(Route(path, pools=True) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        Route("/tokenize"),
        Route("/detokenize"),
        Route("/v1/audio/speech"),
        Route("/v1/audio/voices", "GET", body=None),
        Route("/v1/audio/transcriptions", body="multipart"),
        Route("/v1/audio/translations", body="multipart"),
    )
}
WEBSOCKETS = {route.path: route for route in (REALTIME, Route("/v1/audio/speech/stream", "GET", body=None))}

# An id becomes part of the upstream path, so it must contain no character that is special in a path.
RESPONSE_ID = re.compile(r"\w[\w.:-]{0,255}", re.ASCII)
_STORED = re.compile(rf"/v1/responses/({RESPONSE_ID.pattern})(/cancel)?", re.ASCII)


def find_route(method: str, path: str) -> tuple[Route, str | None]:
    """Returns the route, and the id of the stored response in its path, if any."""
    route, response_id = _FIXED.get(path), None
    if route is None:
        if not (match := _STORED.fullmatch(path)):
            raise unknown_route(path)
        route, response_id = _CANCEL if match[2] else _RETRIEVE, match[1]
    if method != route.method:
        raise ApiError(405, "method_not_allowed", f"{route.path} takes {route.method}, not {method}.")
    return route, response_id


def unknown_route(path: str) -> ApiError:
    if path in WEBSOCKETS:
        return ApiError(426, "upgrade_required", f"{path} is a WebSocket route.")
    near = next((known for known in (f"/v1{path}", path.removeprefix("/v1"), path.rstrip("/")) if known in _FIXED), "")
    hint = f" Did you mean {near}?" if near else ""
    return ApiError(404, "unknown_route", f"The gateway does not serve {path[:200]}.{hint}")
