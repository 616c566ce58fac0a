"""Prefills the reference's texts on the server, and compares each token's log-probability with the reference."""

import secrets
import statistics

from serving.catalog.references import (
    PERCENTILE,
    ErrorStats,
    ReferenceText,
    TokenScores,
    compare_scores,
    logprob_diffs,
    noise_floor_of,
)
from serving.evaluation.checks import CheckResult, EvalTarget, Measure, result_from_measures
from serving.evaluation.limits import error_limits, small_sample_limit
from serving.evaluation.responses import NextTokenResponse
from serving.evaluation.server import COMPLETIONS
from serving.gateway.api.scoring import pair_with_reference

_MEASURE_NAMES = ("mean error", f"{PERCENTILE}th percentile", "share with another top token")
_CACHED_POSITIONS = 24


def check_texts(target: EvalTarget) -> CheckResult:
    reference = target.require_reference()
    pairs = pair_with_reference(reference.texts, target.server.score([text.ids for text in reference.texts]))
    errors = logprob_diffs(pairs)
    return result_from_measures(
        f"{len(errors):,} tokens of {len(pairs)} texts.", _measures(pairs, reference.floor), errors
    )


def check_long_text(target: EvalTarget) -> CheckResult:
    reference, salt = target.require_reference(), secrets.token_hex()
    long = reference.long
    pairs = pair_with_reference([long], target.server.score([long.ids], cache_salt=salt))
    # One text's floor can be low by chance.
    floor = ErrorStats(*map(max, noise_floor_of([long]), reference.floor))
    measures, summary = _measures(pairs, floor), f"The last {len(long.exact.logprobs)} of {len(long.ids):,} tokens"
    if (cached := _errors_from_cache(target, long, salt)) is None:
        return result_from_measures(f"{summary}. The server had no prefix cache hits.", measures)
    measures.append(
        Measure("mean error from the cache", statistics.fmean(cached), floor.mean, small_sample_limit(floor))
    )
    return result_from_measures(f"{summary}, then {len(cached)} of them from the prefix cache.", measures)


def _measures(pairs: list[tuple[TokenScores, TokenScores]], floor: ErrorStats) -> list[Measure]:
    return [
        Measure(*each) for each in zip(_MEASURE_NAMES, compare_scores(pairs), floor, error_limits(floor), strict=True)
    ]


def _errors_from_cache(target: EvalTarget, long: ReferenceText, salt: str) -> list[float] | None:
    """Return errors measured on prefix cache hits, or None if there are no hits.

    Prompt log-probabilities bypass the cache, so each request sends a prefix and allows only the text's next token.
    """
    expected, errors, hits = long.exact.logprobs, [], 0
    for back in range(1, len(expected), max(1, len(expected) // _CACHED_POSITIONS))[:_CACHED_POSITIONS]:
        response = target.server.post(
            COMPLETIONS,
            NextTokenResponse,
            prompt=long.ids[:-back],
            allowed_token_ids=[long.ids[-back]],
            max_tokens=1,
            temperature=0,
            logprobs=0,
            cache_salt=salt,
        )
        errors.append(abs(response["choices"][0]["logprobs"]["token_logprobs"][0] - expected[-back]))
        # Only some servers count cached tokens. The first request may be the one that fills the cache.
        details = response["usage"].get("prompt_tokens_details")
        hits += not details or bool(details.get("cached_tokens"))
        if len(errors) > 1 and not hits:
            return None
    return errors
