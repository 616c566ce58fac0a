"""The shapes of the replies that an evaluation reads. A reply of another shape says nothing about the model."""

from typing import Annotated, Any, NotRequired, TypedDict, TypeVar

import msgspec
from msgspec import Meta

from serving.errors import CouldNotTellError
from serving.gateway.api.scoring import Logprob

# The largest real reply, the scores of the long text, has a few MiB.
MAX_REPLY_BYTES = 2**26
MALFORMED = "Malformed reply"

T = TypeVar("T")
Count = Annotated[float, Meta(ge=0, le=2**53)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
NonEmpty = Annotated[list[T], Meta(min_length=1)]


class MalformedReplyError(CouldNotTellError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{MALFORMED} from {path}: {problem}.")


def check_size(path: str, body: bytes) -> bytes:
    if len(body) >= MAX_REPLY_BYTES:
        raise MalformedReplyError(path, f"it has {MAX_REPLY_BYTES >> 20} MiB or more")
    return body


def decode(path: str, body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise MalformedReplyError(path, str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise MalformedReplyError(path, f"it is not valid JSON, and begins {body[:60]!r}") from None


class _ModelCard(TypedDict):
    id: Annotated[str, Meta(min_length=1, max_length=4096)]
    root: NotRequired[str | None]


class ModelList(TypedDict):
    data: list[_ModelCard]


class Tokenized(TypedDict):
    tokens: NonEmpty[TokenId]


class Detokenized(TypedDict):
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


class Decoded(TypedDict):
    choices: list[_DecodedChoice]


class _PromptDetails(TypedDict, total=False):
    cached_tokens: Count | None


class _Usage(TypedDict, total=False):
    prompt_tokens_details: _PromptDetails | None


class NextToken(TypedDict):
    choices: NonEmpty[_ScoredChoice]
    usage: _Usage


class _Function(TypedDict, total=False):
    name: str | None
    arguments: str | None


class _ToolCall(TypedDict, total=False):
    index: int
    function: _Function | None


class Message(TypedDict, total=False):
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[_ToolCall] | None


class _Candidate(TypedDict):
    token: str
    logprob: Logprob


class _Position(TypedDict):
    top_logprobs: Annotated[list[_Candidate], Meta(min_length=1, max_length=100)]


class _ChatLogprobs(TypedDict):
    content: list[_Position] | None


class Choice(TypedDict, total=False):
    finish_reason: str | None
    token_ids: list[TokenId] | None


class _ChatChoice(Choice):
    message: Message


class Chat(TypedDict):
    choices: NonEmpty[_ChatChoice]


class _ChoiceLogprobs(TypedDict, total=False):
    logprobs: _ChatLogprobs | None


class ChatLogprobs(TypedDict):
    choices: NonEmpty[_ChoiceLogprobs]


class _ChunkChoice(Choice):
    delta: Message


class _Error(TypedDict):
    message: str
    code: NotRequired[Any]


class ErrorReply(TypedDict):
    error: _Error


class ChatChunk(TypedDict, total=False):
    choices: list[_ChunkChoice]
    error: _Error


class DraftCounters(TypedDict):
    proposed: Count
    accepted: Count


class DraftStatus(TypedDict):
    drafted: DraftCounters | None
