"""Schemas of the responses that an evaluation reads. A response that does not match says nothing about the model."""

import re
from itertools import islice
from typing import Annotated, Any, NotRequired, TypedDict, TypeVar

import httpx2
import msgspec
from msgspec import Meta

from serving.errors import CouldNotTellError
from serving.gateway.api.scoring import Logprob

# The largest real response, the long text's prompt log-probabilities, is a few MiB.
MAX_RESPONSE_BYTES = 2**26
MALFORMED = "Malformed response"
# An event has at least one token, and no streaming request asks for nearly this many.
_MAX_EVENTS = 2**14
_NON_SSE_LINE = re.compile(rb"^(?!data:|event:|id:|retry:|:|\r?$)", re.MULTILINE)

T = TypeVar("T")
Count = Annotated[float, Meta(ge=0, le=2**53)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
NonEmpty = Annotated[list[T], Meta(min_length=1)]


class MalformedResponseError(CouldNotTellError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{MALFORMED} from {path}: {problem}.")


def check_size(path: str, body: bytes) -> bytes:
    if len(body) >= MAX_RESPONSE_BYTES:
        raise MalformedResponseError(path, f"it has {MAX_RESPONSE_BYTES >> 20} MiB or more")
    return body


def decode(path: str, body: bytes, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=schema)
    except msgspec.ValidationError as error:
        raise MalformedResponseError(path, str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise MalformedResponseError(path, f"it is not valid JSON, and begins {body[:60]!r}") from None


def decode_events(path: str, body: bytes, schema: type[T]) -> list[T]:
    """Decode the JSON events of a complete SSE body, without the final `[DONE]`."""
    # Latin-1 maps each byte to one character, so that `decode` gets any invalid UTF-8 unchanged and rejects it.
    headers = {"content-type": "text/event-stream; charset=latin-1"}
    response = httpx2.Response(200, headers=headers, content=body, request=httpx2.Request("POST", path))
    events = list(islice(httpx2.EventSource(response, max_event_size=None), _MAX_EVENTS + 1))
    # An SSE parser skips lines that it does not know, and the lost tokens would look like a wrong answer.
    if len(events) > _MAX_EVENTS or _NON_SSE_LINE.search(body):
        raise MalformedResponseError(path, f"it is not a valid event stream, and begins {body[:60]!r}")
    return [decode(path, event.data.encode("latin-1"), schema) for event in events if event.data != "[DONE]"]


class _ListedModel(TypedDict):
    id: Annotated[str, Meta(min_length=1, max_length=4096)]
    root: NotRequired[str | None]


class ModelList(TypedDict):
    data: list[_ListedModel]


class TokenizeResponse(TypedDict):
    tokens: NonEmpty[TokenId]


class DetokenizeResponse(TypedDict):
    prompt: str


class PromptTokensResponse(TypedDict):
    prompt_token_ids: NonEmpty[TokenId]


class _TokenLogprobs(TypedDict):
    token_logprobs: NonEmpty[Logprob]


class _LogprobsChoice(TypedDict):
    logprobs: _TokenLogprobs


class _DecodedChoice(_LogprobsChoice):
    index: int
    token_ids: list[TokenId]


class CompletionResponse(TypedDict):
    choices: list[_DecodedChoice]


class _PromptDetails(TypedDict, total=False):
    cached_tokens: Count | None


class _UsageDetails(TypedDict, total=False):
    prompt_tokens_details: _PromptDetails | None


class NextTokenResponse(TypedDict):
    choices: NonEmpty[_LogprobsChoice]
    usage: _UsageDetails


class _FunctionCall(TypedDict, total=False):
    name: str | None
    arguments: str | None


class _ToolCall(TypedDict, total=False):
    index: int
    function: _FunctionCall | None


class ChatMessage(TypedDict, total=False):
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[_ToolCall] | None


class _TopLogprob(TypedDict):
    token: str
    logprob: Logprob


class _Position(TypedDict):
    top_logprobs: Annotated[list[_TopLogprob], Meta(min_length=1, max_length=100)]


class _ChatLogprobs(TypedDict):
    content: list[_Position] | None


class ChoiceFields(TypedDict, total=False):
    finish_reason: str | None
    token_ids: list[TokenId] | None


class _ChatChoice(ChoiceFields):
    message: ChatMessage


class ChatResponse(TypedDict):
    choices: NonEmpty[_ChatChoice]


class _ChoiceLogprobs(TypedDict, total=False):
    logprobs: _ChatLogprobs | None


class ChatLogprobs(TypedDict):
    choices: NonEmpty[_ChoiceLogprobs]


class _ChunkChoice(ChoiceFields):
    delta: ChatMessage


class _ErrorDetails(TypedDict):
    message: str
    code: NotRequired[Any]


class ErrorResponse(TypedDict):
    error: _ErrorDetails


class ChatChunk(TypedDict, total=False):
    choices: list[_ChunkChoice]
    error: _ErrorDetails


class DraftCounters(TypedDict):
    proposed: Count
    accepted: Count


class DraftStatus(TypedDict):
    drafted: DraftCounters | None
