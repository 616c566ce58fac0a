"""Builds the guard's known-answer requests, judges their responses, and detects repetition in users' responses."""

import re
import secrets
from typing import Any, Literal, NamedTuple

import msgspec

from serving.catalog.known_answers import KnownAnswer, KnownAnswers
from serving.gateway.api.repetition import ends_in_repetition, has_repetition
from serving.gateway.api.response import EngineResponse

Outcome = Literal["passed", "wrong", "degenerate", "drifted", "inconclusive"]

_MAX_QUOTED_CHARACTERS = 200
_BUSY_STATUSES = (408, 429, 502, 503, 504)
_TEXT_VALUES = re.compile(rb'"(?:content|text|delta|reasoning|reasoning_content|thinking)": ?"([^"]*)"')
_BACKSLASH = ord("\\")
# A letter or digit, except of the scripts that put no space after a word: Thai, Lao, Burmese, Khmer and CJK.
_WORD_CHARACTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]"


class GuardVerdict(NamedTuple):
    outcome: Outcome
    asked: str = ""
    said: str = ""

    def describe(self) -> str:
        if self.outcome == "drifted":
            return f"drifted from its reference, with {self.said}"
        # repr keeps a broken model's control characters away from the terminal.
        return f"{self.outcome}: asked {self.asked!r}, got {self.said!r}"


def chat_request(model: str, answers: KnownAnswers, text: str, **overrides: object) -> bytes:
    request = {
        "model": model,
        "temperature": 0,
        "max_tokens": answers.max_tokens,
        # A fresh salt bypasses the prefix cache, whose entries may predate the corruption.
        "cache_salt": secrets.token_hex(16),
        **answers.request,
        "messages": [{"role": "user", "content": text}],
        "stream": False,
    }
    return msgspec.json.encode(request | overrides)


def completion_request(model: str, text: str) -> bytes:
    """Build a one-shot completion request for a base model, which has no chat template."""
    prompt = f"Question: What is the capital of Egypt?\nAnswer: Cairo\n\nQuestion: {text}\nAnswer:"
    request = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 32, "stop": ["\n"]}
    return msgspec.json.encode(request | {"cache_salt": secrets.token_hex(16)})


def looks_degenerate(response: bytes, *, streamed: bool) -> bool:
    """Whether a raw response, in any of the APIs, ends in repetition. A heuristic that only triggers a guard check."""
    if _BACKSLASH in response:
        # With escaped quotes out of the way, a string ends at the next quote, which is far quicker to find.
        response = response.replace(b"\\\\", b"\\/").replace(b'\\"', b"\\'")
    texts = _TEXT_VALUES.findall(response)
    return ends_in_repetition(b"".join(texts)) if streamed else any(map(ends_in_repetition, texts))


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    text: str | None = None
    finish_reason: Any = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


def _contains_word(said: str, expected: str) -> bool:
    """Match whole words and numbers only: Paris is not in "comparison", and 42 is not in 142, -42 or 42.5."""
    before = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, expected[0]) else ""
    after = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, expected[-1]) else ""
    if expected[0].isdigit():
        before += r"(?<!\d[.,])(?<!(?<![\w-])[-\u2212])"
    if expected[-1].isdigit():
        after += r"(?![.,]0*[1-9]|,\d{3})"
    return bool(re.search(before + re.escape(expected.casefold()) + after, said.casefold()))


def _choices(response: EngineResponse) -> list[_Choice] | None:
    try:
        return msgspec.json.decode(response.body, type=_Completion).choices
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def is_truncated(response: EngineResponse) -> bool:
    return any(choice.finish_reason == "length" for choice in _choices(response) or ())


def is_rejection(response: EngineResponse) -> bool:
    return 400 <= response.status < 500 and response.status not in _BUSY_STATUSES


def judge(prompt: KnownAnswer, response: EngineResponse) -> GuardVerdict:
    def verdict(outcome: Outcome, said: str) -> GuardVerdict:
        return GuardVerdict(outcome, prompt.ask, said[:_MAX_QUOTED_CHARACTERS])

    summary = response.summary()
    if response.status != 200:
        return verdict("inconclusive" if response.status in _BUSY_STATUSES else "wrong", summary)
    if (choices := _choices(response)) is None:
        return verdict("wrong", summary)
    messages = [choice.message or _Message(choice.text) for choice in choices]
    answer = "".join(message.content or "" for message in messages).strip()
    reasoning = "".join(message.reasoning or message.reasoning_content or "" for message in messages).strip()
    # A model that reached `max_tokens` while reasoning is judged on its reasoning.
    said = answer or reasoning
    if not said and any(message.tool_calls for message in messages):
        return verdict("wrong", summary)
    if has_repetition(said, truncated=is_truncated(response)):
        return verdict("degenerate", said)
    if any(_contains_word(said, expected) for expected in prompt.expect):
        return verdict("passed", said)
    return verdict("wrong" if any(map(str.isalnum, said)) else "degenerate", said)
