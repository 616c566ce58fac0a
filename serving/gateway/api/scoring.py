"""Requests prompt log-probabilities for fixed texts, and compares them with a reference."""

import secrets
import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from serving.catalog.references import Reference, ReferenceText, TokenScores, logprob_diffs, noise_floor_of
from serving.gateway.api.answers import GuardVerdict
from serving.gateway.api.response import EngineResponse

_CHECK_DESCRIPTION = "to score the reference's texts"
_GUARD_TEXTS = 2
# A multiple of the noise floor. A few hundred tokens are noisier than the thousands that `patchbay eval` scores.
_GUARD_MARGIN = 2.5
# vLLM computes log-probabilities in float32, so even a broken model's are in this range and get judged.
_FLOAT32_MAX = 3.4028235e38

Logprob = Annotated[float, msgspec.Meta(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]


class _Candidate(msgspec.Struct):
    logprob: Logprob


class _ScoredChoice(msgspec.Struct):
    index: int
    prompt_logprobs: list[dict[int, _Candidate] | None]


class _ScoredCompletion(msgspec.Struct):
    choices: list[_ScoredChoice]


class ScoredText(TokenScores):
    best: tuple[float, ...]
    """The log-probability of the top token at each position."""


def pair_with_reference(
    texts: Sequence[ReferenceText], scores: Sequence[TokenScores]
) -> list[tuple[TokenScores, TokenScores]]:
    """Pair each text's reference scores with the server's scores for the same trailing tokens."""
    pairs = []
    for text, got in zip(texts, scores, strict=True):
        count = len(text.exact.logprobs)
        pairs.append((text.exact, TokenScores(logprobs=got.logprobs[-count:], top=got.top[-count:])))
    return pairs


def scoring_request(texts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Build a /v1/completions request for prompt log-probabilities. A fresh salt bypasses the prefix cache."""
    return {"prompt": texts, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 1, "cache_salt": secrets.token_hex()}


def read_scores(response: bytes, texts: Sequence[Sequence[int]]) -> list[ScoredText] | None:
    """Returns the scores of every token but each text's first, or None if the response lacks any."""
    try:
        choices = sorted(msgspec.json.decode(response, type=_ScoredCompletion).choices, key=lambda choice: choice.index)
        return [_scores(choice, ids) for choice, ids in zip(choices, texts, strict=True)]
    except (msgspec.DecodeError, ValueError, KeyError):
        return None


def _scores(choice: _ScoredChoice, ids: Sequence[int]) -> ScoredText:
    positions = [
        {token: each.logprob for token, each in (position or {}).items()} for position in choice.prompt_logprobs[1:]
    ]
    logprobs = tuple(position[token] for position, token in zip(positions, ids[1:], strict=True))
    top = tuple(max(position, key=position.__getitem__) for position in positions)
    return ScoredText(logprobs=logprobs, top=top, best=tuple(max(position.values()) for position in positions))


def _guard_texts(reference: Reference) -> Sequence[ReferenceText]:
    return reference.texts[:_GUARD_TEXTS]


def drift_request(model: str, reference: Reference) -> bytes:
    return msgspec.json.encode({"model": model} | scoring_request([text.ids for text in _guard_texts(reference)]))


def scoring_failed(cause: str) -> GuardVerdict:
    return GuardVerdict("inconclusive", _CHECK_DESCRIPTION, f"no scores: {cause}")


def judge_drift(reference: Reference, response: EngineResponse) -> GuardVerdict:
    texts = _guard_texts(reference)
    if response.status != 200 or not (scores := read_scores(response.body, [text.ids for text in texts])):
        return scoring_failed(response.summary())
    error = statistics.fmean(logprob_diffs(pair_with_reference(texts, scores)))
    limit = _GUARD_MARGIN * max(reference.floor.mean, noise_floor_of(texts).mean)
    return GuardVerdict(
        "passed" if error <= limit else "drifted",
        _CHECK_DESCRIPTION,
        f"an error of {error:.3f}; the limit is {limit:.3f}",
    )
