"""The evaluation's client for a running vLLM server or gateway."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from serving.engine.http import NoResponseError, http_request
from serving.errors import CouldNotTellError, UsageError
from serving.evaluation import responses
from serving.evaluation.responses import MalformedResponseError
from serving.gateway.api import routes
from serving.gateway.api.scoring import ScoredText, read_scores, scoring_request
from serving.gateway.config.keys import KEYS_VARIABLE
from serving.gateway.wire.addresses import Address, parse_address

CHAT, COMPLETIONS = routes.CHAT.path, routes.COMPLETIONS.path
# A first request may compile kernels.
_POST_TIMEOUT_SECONDS = 900
_GET_TIMEOUT_SECONDS = 10
_RETRY_DELAYS_ON_429 = (1, 2, 4, 8, 15)
_MAX_QUOTED_CHARACTERS = 300
_MAX_MESSAGE_CHARACTERS = 4000


T = TypeVar("T")


class HttpStatusError(CouldNotTellError):
    """The server returned an error status. `message` is its error message."""

    def __init__(self, path: str, status: int, message: str) -> None:
        super().__init__(f"{path} returned {status}: {message[:_MAX_QUOTED_CHARACTERS]!r}")
        self.status, self.message = status, message[:_MAX_MESSAGE_CHARACTERS]

    @property
    def is_engine_failure(self) -> bool:
        """Whether the engine failed on a valid request. A NaN makes vLLM fail to serialize its response."""
        return self.status == 500 or "Out of range float" in self.message


def address_of(url: str) -> Address:
    try:
        return parse_address(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise UsageError(f"--url: {error}.") from None


@dataclass(frozen=True)
class Server:
    address: Address
    key: str | None = field(default=None, repr=False)
    model: str = ""
    chat_fields: Mapping[str, Any] = field(default_factory=dict)
    """Fields that a recipe adds to each chat request."""
    timeout: float = _POST_TIMEOUT_SECONDS

    def with_model(self, model: str | None, preferred: str | None = None) -> Self:
        """Return a client for `model`, or else the preferred or only model, after checking that it responds."""
        try:
            cards = responses.decode("/v1/models", self.get("/v1/models"), responses.ModelList)["data"]
        except MalformedResponseError as error:
            raise CouldNotTellError(f"{self.address} is not a vLLM server or a Patchbay gateway. {error}") from None
        except HttpStatusError as error:
            raise CouldNotTellError(f"{self.address} is not a vLLM server that is ready: {error}.") from None
        # vLLM lists one model under each of its names.
        names = list({card.get("root", card["id"]): card["id"] for card in reversed(cards)}.values())[::-1]
        listed = ", ".join(map(repr, names))[:_MAX_MESSAGE_CHARACTERS]
        # A gateway may have the preferred model out of service, and another must not be evaluated in its place.
        is_one_engine = len(names) == 1 and "root" in cards[0]
        if model is None and preferred and not is_one_engine:
            model = preferred
        if model is None and len(names) > 1:
            raise UsageError(f"{self.address} serves {listed}. Name one with --model.")
        if model is None and not names:
            raise CouldNotTellError(f"{self.address} has no model in service. `patchbay status` says why.")
        chosen = replace(self, model=model or names[0])
        try:
            chosen.tokenize("Hello")
        except (HttpStatusError, MalformedResponseError) as error:
            others = f" It serves {listed}." if names and chosen.model not in names else ""
            raise CouldNotTellError(
                f"{chosen.model!r} is not usable: {str(error).removesuffix('.')}.{others}"
            ) from None
        return chosen

    def get(self, path: str) -> bytes:
        return self._request(path, None, _GET_TIMEOUT_SECONDS)

    def post(self, path: str, schema: type[T] = dict, /, **fields: Any) -> T:  # type: ignore[assignment]
        return responses.decode(path, self._post(path, fields), schema)

    def chat(self, messages: list[dict[str, Any]], schema: type[T] = dict, /, **fields: Any) -> T:  # type: ignore[assignment]
        return self.post(CHAT, schema, **{"temperature": 0, **self.chat_fields, "messages": messages, **fields})

    def chat_events(self, messages: list[dict[str, Any]], **fields: Any) -> list[responses.ChatChunk]:
        body = self._post(CHAT, {"temperature": 0, **self.chat_fields, "messages": messages, **fields, "stream": True})
        events = responses.decode_events(CHAT, body, responses.ChatChunk)
        if error := next((event["error"] for event in events if "error" in event), None):
            raise HttpStatusError(
                CHAT, error["code"] if error.get("code") in range(400, 600) else 502, error["message"]
            )
        if not all("choices" in event for event in events):
            raise MalformedResponseError(CHAT, "a chunk has no `choices`")
        return events

    def tokenize(self, text: str) -> list[int]:
        return self.post("/tokenize", responses.TokenizeResponse, prompt=text)["tokens"]

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.post("/detokenize", responses.DetokenizeResponse, tokens=tokens)["prompt"]

    def score(self, texts: Sequence[Sequence[int]], **fields: Any) -> list[ScoredText]:
        body, scores = self._post(COMPLETIONS, scoring_request(texts) | fields), None
        with contextlib.suppress(RecursionError):
            scores = read_scores(body, texts)
        if not scores:
            raise MalformedResponseError(COMPLETIONS, "it lacks the prompt's log-probabilities in float32's range")
        if any(value > 0.01 for each in scores for value in each.logprobs):
            raise CouldNotTellError("The server returns logits. Start it without --logprobs-mode.")
        return scores

    def _post(self, path: str, fields: Mapping[str, Any]) -> bytes:
        body = json.dumps({"model": self.model, **fields}).encode()
        for delay in _RETRY_DELAYS_ON_429:
            try:
                return self._request(path, body, self.timeout)
            except HttpStatusError as error:
                if error.status != 429:
                    raise
            time.sleep(delay)
        return self._request(path, body, self.timeout)

    def _request(self, path: str, body: bytes | None, timeout: float) -> bytes:
        address, headers = self.address, {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            status, content = http_request(
                address.host,
                address.port,
                address.prefix + path,
                timeout=timeout,
                headers=headers,
                json=body,
                tls=bool(address.tls_name),
                max_bytes=responses.MAX_RESPONSE_BYTES,
            )
        except NoResponseError as error:
            raise CouldNotTellError(
                f"No server answers at {address}: {error}. Start one, or name it with --url."
            ) from None
        if status == 401:
            raise CouldNotTellError(f"The server at {address} needs a valid key. Put one first in {KEYS_VARIABLE}.")
        if status != 200:
            message = content.decode(errors="replace")
            with contextlib.suppress(MalformedResponseError):
                message = responses.decode(path, content, responses.ErrorResponse)["error"]["message"]
            raise HttpStatusError(path, status, message)
        return responses.check_size(path, content)
