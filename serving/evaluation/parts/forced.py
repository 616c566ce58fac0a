"""Forces the reference's texts through the server's prefill, and compares each token's log-probability."""

import secrets
import statistics

from serving.catalog.references import PERCENTILE, Errors, Passage, Scores, errors_between, floor_of, gaps
from serving.evaluation.limits import limit_for_few, limits_over
from serving.evaluation.parts import Measure, Result, Subject, measured
from serving.evaluation.replies import NextToken
from serving.evaluation.server import COMPLETIONS
from serving.gateway.api.scoring import pair_with_reference

_NAMES = ("mean error", f"{PERCENTILE}th percentile", "share with another top token")
_CACHED_PLACES = 24


def texts(subject: Subject) -> Result:
    reference = subject.needed_reference()
    pairs = pair_with_reference(reference.texts, subject.server.score([text.ids for text in reference.texts]))
    errors = gaps(pairs)
    return measured(f"{len(errors):,} tokens of {len(pairs)} texts.", _measures(pairs, reference.floor), errors)


def long_text(subject: Subject) -> Result:
    reference, salt = subject.needed_reference(), secrets.token_hex()
    long = reference.long
    pairs = pair_with_reference([long], subject.server.score([long.ids], cache_salt=salt))
    # One text's floor can be low by chance.
    floor = Errors(*map(max, floor_of([long]), reference.floor))
    measures, summary = _measures(pairs, floor), f"The last {len(long.exact.logprobs)} of {len(long.ids):,} tokens"
    if (cached := _errors_from_cache(subject, long, salt)) is None:
        return measured(f"{summary}. The server took none of it from a prefix cache.", measures)
    measures.append(Measure("mean error from the cache", statistics.fmean(cached), floor.mean, limit_for_few(floor)))
    return measured(f"{summary}, then {len(cached)} of them from the prefix cache.", measures)


def _measures(pairs: list[tuple[Scores, Scores]], floor: Errors) -> list[Measure]:
    return [Measure(*each) for each in zip(_NAMES, errors_between(pairs), floor, limits_over(floor), strict=True)]


def _errors_from_cache(subject: Subject, long: Passage, salt: str) -> list[float] | None:
    """Scoring a prompt bypasses the cache, so the text is cut short and its next token is the only one allowed."""
    right, errors, hits = long.exact.logprobs, [], 0
    for back in range(1, len(right), max(1, len(right) // _CACHED_PLACES))[:_CACHED_PLACES]:
        reply = subject.server.post(
            COMPLETIONS,
            NextToken,
            prompt=long.ids[:-back],
            allowed_token_ids=[long.ids[-back]],
            max_tokens=1,
            temperature=0,
            logprobs=0,
            cache_salt=salt,
        )
        errors.append(abs(reply["choices"][0]["logprobs"]["token_logprobs"][0] - right[-back]))
        # Only some servers count cached tokens. The first request may be the one that fills the cache.
        details = reply["usage"].get("prompt_tokens_details")
        hits += not details or bool(details.get("cached_tokens"))
        if len(errors) > 1 and not hits:
            return None
    return errors
