"""The shapes of the replies that an evaluation reads. A reply of another shape says nothing about the model."""

from typing import Annotated, Any, NotRequired, TypedDict, TypeVar

import msgspec
from msgspec import Meta

from serving.errors import CouldNotTellError
from serving.gateway.api.scoring import Logprob

# The largest real reply, the scores of the long text, has a few MiB.
MAX_RESPONSE_BYTES = 2**26
MALFORMED = "Malformed reply"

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


def decode(path: str, body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise MalformedResponseError(path, str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise MalformedResponseError(path, f"it is not valid JSON, and begins {body[:60]!r}") from None


class _ListedModel(TypedDict):
    id: Annotated[str, Meta(min_length=1, max_length=4096)]
    root: NotRequired[str | None]


class ModelList(TypedDict):
    data: list[_ListedModel]


class TokenizeResponse(TypedDict):
    tokens: NonEmpty[TokenId]


class DetokenizeResponse(TypedDict):
    prompt: str


class RenderedChat(TypedDict):
    prompt_token_ids: NonEmpty[TokenId]


class _TokenLogprobs(TypedDict):
    token_logprobs: NonEmpty[Logprob]


class _ScoredChoice(TypedDict):
    logprobs: _TokenLogprobs


class _DecodedChoice(_ScoredChoice):
    index: int
    token_ids: list[TokenId]


class CompletionResponse(TypedDict):
    choices: list[_DecodedChoice]


class _PromptDetails(TypedDict, total=False):
    cached_tokens: Count | None


class _UsageDetails(TypedDict, total=False):
    prompt_tokens_details: _PromptDetails | None


class NextTokenResponse(TypedDict):
    choices: NonEmpty[_ScoredChoice]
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
