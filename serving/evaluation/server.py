"""A running vLLM or gateway, as an evaluation asks it."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from serving.engine.asking import NoAnswerError, ask
from serving.errors import CouldNotTellError, UsageError
from serving.gateway.api import routes
from serving.gateway.api.scoring import Scored, read_scores, scoring_request
from serving.gateway.config.keys import KEYS_VARIABLE
from serving.gateway.wire.addresses import Address, parse_address

CHAT, COMPLETIONS = routes.CHAT.path, routes.COMPLETIONS.path
# A first request may compile kernels.
_REPLY_SECONDS = 900
_GLANCE_SECONDS = 10
_PAUSES_WHEN_BUSY = (1, 2, 4, 8, 15)
_QUOTED_CHARACTERS = 300


class RefusedError(CouldNotTellError):
    def __init__(self, path: str, status: int, said: str) -> None:
        super().__init__(f"{path} answered {status}: {said[:_QUOTED_CHARACTERS]!r}")
        self.status, self.said = status, said

    @property
    def is_a_fault(self) -> bool:
        """The engine ran a sound request and broke. A NaN makes it fail to write its reply."""
        return self.status == 500 or "Out of range float" in self.said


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
    """What a recipe adds to each chat request."""

    def serving(self, model: str | None, likely: str | None = None) -> Self:
        """This server with that model, or else the likely or the only one, once it has been seen to answer."""
        try:
            cards = json.loads(self.get("/v1/models"))["data"]
            # vLLM lists one model under each of its names.
            names = list({card.get("root", card["id"]): card["id"] for card in reversed(cards)}.values())[::-1]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CouldNotTellError(f"{self.address} is not a vLLM server or a Patchbay gateway.") from None
        except RefusedError as error:
            raise CouldNotTellError(f"{self.address} is not a vLLM server that is ready: {error}.") from None
        # A gateway may have the likely one out of service, and must not be judged on another in its place.
        is_one_engine = len(names) == 1 and "root" in cards[0]
        if model is None and likely and not is_one_engine:
            model = likely
        if model is None and len(names) > 1:
            raise UsageError(f"{self.address} serves {', '.join(map(repr, names))}. Name one with --model.")
        if model is None and not names:
            raise CouldNotTellError(f"{self.address} has no model in service. `patchbay status` says why.")
        chosen = replace(self, model=model or names[0])
        try:
            chosen.tokenize("Hello")
        except RefusedError as error:
            others = f" It serves {', '.join(map(repr, names))}." if names and chosen.model not in names else ""
            raise CouldNotTellError(f"{chosen.model!r} cannot be asked: {error}.{others}") from None
        return chosen

    def get(self, path: str) -> bytes:
        return self._exchange(path, None, _GLANCE_SECONDS)

    def post(self, path: str, **fields: Any) -> Any:
        return json.loads(self._post(path, fields))

    def chat(self, messages: list[dict[str, Any]], **fields: Any) -> Any:
        return self.post(CHAT, **{"temperature": 0, **self.chat_fields, "messages": messages, **fields})

    def chat_events(self, messages: list[dict[str, Any]], **fields: Any) -> list[Any]:
        body = self._post(CHAT, {"temperature": 0, **self.chat_fields, "messages": messages, **fields, "stream": True})
        lines = (line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:"))
        events = [json.loads(line) for line in lines if line != b"[DONE]"]
        if error := next((event["error"] for event in events if "error" in event), None):
            raise RefusedError(CHAT, error["code"] if isinstance(error.get("code"), int) else 502, error["message"])
        return events

    def tokenize(self, text: str) -> list[int]:
        return list(self.post("/tokenize", prompt=text)["tokens"])

    def score(self, texts: Sequence[Sequence[int]], **fields: Any) -> list[Scored]:
        if not (scores := read_scores(self._post(COMPLETIONS, scoring_request(texts) | fields), texts)):
            raise CouldNotTellError("The server does not return a prompt's log-probabilities.")
        if any(value > 0.01 for each in scores for value in each.logprobs):
            raise CouldNotTellError("The server returns logits. Start it without --logprobs-mode.")
        return scores

    def _post(self, path: str, fields: Mapping[str, Any]) -> bytes:
        body = json.dumps({"model": self.model, **fields}).encode()
        for pause in _PAUSES_WHEN_BUSY:
            try:
                return self._exchange(path, body, _REPLY_SECONDS)
            except RefusedError as error:
                if error.status != 429:
                    raise
            time.sleep(pause)
        return self._exchange(path, body, _REPLY_SECONDS)

    def _exchange(self, path: str, body: bytes | None, timeout: float) -> bytes:
        at, headers = self.address, {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            status, reply = ask(
                at.host, at.port, at.prefix + path, timeout=timeout, headers=headers, json=body, tls=bool(at.tls_name)
            )
        except NoAnswerError as error:
            raise CouldNotTellError(f"No server answers at {at}: {error}. Start one, or name it with --url.") from None
        if status == 401:
            raise CouldNotTellError(f"The server at {at} needs a valid key. Put one first in {KEYS_VARIABLE}.")
        if status != 200:
            said = reply.decode(errors="replace")
            with contextlib.suppress(ValueError, LookupError, TypeError):
                said = str(json.loads(said)["error"]["message"])
            raise RefusedError(path, status, said)
        return reply
