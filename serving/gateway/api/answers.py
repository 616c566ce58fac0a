"""Words a known-answer prompt, and judges what a model said: to one, or in passing to a user."""

import re
import secrets
from typing import Any, Literal, NamedTuple

import msgspec

from serving.catalog.known_answers import KnownAnswer, KnownAnswers
from serving.gateway.api.repetition import ends_in_a_loop, holds_a_loop
from serving.gateway.api.response import EngineResponse

Outcome = Literal["passed", "wrong", "degenerate", "drifted", "inconclusive"]

_QUOTED_CHARACTERS = 200
_BUSY = (408, 429, 502, 503, 504)
_TEXT_VALUES = re.compile(rb'"(?:content|text|delta|reasoning|reasoning_content|thinking)": ?"([^"]*)"')
_BACKSLASH = ord("\\")
# A letter or digit, except of the scripts that put no space after a word: Thai, Lao, Burmese, Khmer and CJK.
_JOINING = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]"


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
        # A fresh salt keeps the prompt out of the prefix cache, which may date from when all was well.
        "cache_salt": secrets.token_hex(16),
        **answers.request,
        "messages": [{"role": "user", "content": text}],
        "stream": False,
    }
    return msgspec.json.encode(request | overrides)


def completion_request(model: str, text: str) -> bytes:
    """For a base model, which has no chat template. The example shows it the form of an answer."""
    prompt = f"Question: What is the capital of Egypt?\nAnswer: Cairo\n\nQuestion: {text}\nAnswer:"
    request = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 32, "stop": ["\n"]}
    return msgspec.json.encode(request | {"cache_salt": secrets.token_hex(16)})


def looks_degenerate(reply: bytes, *, streamed: bool) -> bool:
    """A guess from a live reply's raw JSON, in any of the APIs. It is only ever grounds for a recheck."""
    if _BACKSLASH in reply:
        # With escaped quotes out of the way, a string ends at the next quote, which is far quicker to find.
        reply = reply.replace(b"\\\\", b"\\/").replace(b'\\"', b"\\'")
    texts = _TEXT_VALUES.findall(reply)
    return ends_in_a_loop(b"".join(texts)) if streamed else any(map(ends_in_a_loop, texts))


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


def _holds_whole(said: str, expected: str) -> bool:
    """Paris is not in "comparison", and 42 is not in 142, -42 or 42.5."""
    before = f"(?<!{_JOINING})" if re.match(_JOINING, expected[0]) else ""
    after = f"(?!{_JOINING})" if re.match(_JOINING, expected[-1]) else ""
    if expected[0].isdigit():
        before += r"(?<!\d[.,])(?<!(?<![\w-])[-\u2212])"
    if expected[-1].isdigit():
        after += r"(?![.,]0*[1-9]|,\d{3})"
    return bool(re.search(before + re.escape(expected.casefold()) + after, said.casefold()))


def _choices(reply: EngineResponse) -> list[_Choice] | None:
    try:
        return msgspec.json.decode(reply.body, type=_Completion).choices
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def is_truncated(reply: EngineResponse) -> bool:
    return any(choice.finish_reason == "length" for choice in _choices(reply) or ())


def is_rejection(reply: EngineResponse) -> bool:
    return 400 <= reply.status < 500 and reply.status not in _BUSY


def judge(prompt: KnownAnswer, reply: EngineResponse) -> GuardVerdict:
    def judged(outcome: Outcome, said: str) -> GuardVerdict:
        return GuardVerdict(outcome, prompt.ask, said[:_QUOTED_CHARACTERS])

    raw = reply.summary()
    if reply.status != 200:
        return judged("inconclusive" if reply.status in _BUSY else "wrong", raw)
    if (choices := _choices(reply)) is None:
        return judged("wrong", raw)
    messages = [choice.message or _Message(choice.text) for choice in choices]
    answer = "".join(message.content or "" for message in messages).strip()
    thinking = "".join(message.reasoning or message.reasoning_content or "" for message in messages).strip()
    # A model that ran out of tokens while thinking is judged on its thoughts.
    said = answer or thinking
    if not said and any(message.tool_calls for message in messages):
        return judged("wrong", raw)
    if holds_a_loop(said, cut_short=is_truncated(reply)):
        return judged("degenerate", said)
    if any(_holds_whole(said, expected) for expected in prompt.expect):
        return judged("passed", said)
    return judged("wrong" if any(map(str.isalnum, said)) else "degenerate", said)
