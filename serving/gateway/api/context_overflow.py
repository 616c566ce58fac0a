"""Restates vLLM's errors for an overlong prompt as each API's own. Agents compact their history on seeing those."""

import re
import secrets
import time
from typing import Any, NamedTuple

import msgspec

from serving.gateway.api.errors import ApiError, Dialect

OVERFLOW_CODE = "context_length_exceeded"

_MAX_ERROR_BYTES = 2048
_JSON, _EVENTS = b"content-type: application/json\r\n", b"content-type: text/event-stream\r\n"
_CONTEXT = r"This model's maximum context length is (?P<context>\d+) tokens\. However, "
_OUTPUT = r"(?:you requested (?P<output>\d+) output tokens and )?your prompt contains "
_MESSAGES = [
    re.compile(pattern)
    for pattern in (
        _CONTEXT + _OUTPUT + r"(?:at least )?(?P<prompt>\d+) input tokens",
        _CONTEXT + _OUTPUT + r"\d+ characters",
        r"Input length \((?P<prompt>\d+)\) exceeds model's maximum context length \((?P<context>\d+)\)",
        r"The engine prompt length (?P<prompt>\d+) exceeds the max_model_len (?P<context>\d+)",
        r"The decoder prompt \(length (?P<prompt>\d+)\) .*?maximum model length of (?P<context>\d+)",
    )
]


class _Error(msgspec.Struct):
    message: str


class _ErrorBody(msgspec.Struct):
    error: _Error


class Overflow(NamedTuple):
    prompt_tokens: int
    """A lower bound, since vLLM stops tokenizing at the limit."""
    max_prompt_tokens: int
    engine_message: str

    def response(self, dialect: Dialect, model: str, *, streamed: bool) -> tuple[int, bytes, bytes]:
        """Returns the status, header lines and body."""
        if dialect == "anthropic":
            message = f"prompt is too long: {self.prompt_tokens} tokens > {self.max_prompt_tokens} maximum"
        elif dialect == "responses":
            message = f"Your input exceeds the context window of this model. {self.engine_message}"
        else:
            message = self.engine_message
        error = ApiError(400, OVERFLOW_CODE, message)
        if dialect == "responses" and streamed:
            return 200, _EVENTS, _failed_stream(error, model)
        return 400, _JSON, error.body(dialect)


def _event(kind: str, number: int, response: dict[str, Any]) -> bytes:
    data = msgspec.json.encode({"type": kind, "sequence_number": number, "response": response})
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _failed_stream(error: ApiError, model: str) -> bytes:
    """Codex reads the code from `response.failed`, and the openai client raises on the `error` event."""
    response = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
    response |= {"model": model, "output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    failure = {"status": "failed", "error": {"code": error.code, "message": str(error)}}
    created = _event("response.created", 0, response | {"status": "in_progress"})
    return created + error.event("responses") + _event("response.failed", 2, response | failure)


def find_overflow(body: bytes) -> Overflow | None:
    """Returns what an engine's 400 says about the prompt's length, if that is its cause."""
    try:
        message = msgspec.json.decode(body[:_MAX_ERROR_BYTES], type=_ErrorBody).error.message
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    for pattern in _MESSAGES:
        if match := pattern.match(message):
            found = {name: int(value) for name, value in match.groupdict().items() if value}
            limit = found["context"] - max(found.get("output", 0), 1)
            return Overflow(max(found.get("prompt", 0), limit + 1), limit, message)
    return None
