"""How far above its noise floor a correct server's errors may be."""

from serving.catalog.references import ErrorStats, Reference

# The mean of a small sample varies more, so checks that score few tokens have a higher limit.
_LARGE_SAMPLE_FACTOR, _SMALL_SAMPLE_FACTOR = 2.0, 3.0
_PERCENTILE_FACTOR = 2.5
_DISAGREEMENT_MARGIN = 0.02
# Used without a reference: the mean error from 16-bit rounding, and from 4-bit activations, stays below these.
MAX_16_BIT_DECODE_ERROR, MAX_4_BIT_DECODE_ERROR = 0.1, 1.0


def error_limits(floor: ErrorStats) -> ErrorStats:
    disagreement = _LARGE_SAMPLE_FACTOR * floor.disagreement + _DISAGREEMENT_MARGIN
    return ErrorStats(_LARGE_SAMPLE_FACTOR * floor.mean, _PERCENTILE_FACTOR * floor.high, disagreement)


def small_sample_limit(floor: ErrorStats) -> float:
    return _SMALL_SAMPLE_FACTOR * floor.mean


def audio_error_limit(floor: float) -> float:
    return _LARGE_SAMPLE_FACTOR * floor


def smallest_weakening(reference: Reference) -> float:
    return reference.weakening_seen_at(error_limits(reference.floor).mean)


def describe_sensitivity(reference: Reference) -> str:
    if (weakening := smallest_weakening(reference)) >= 1:
        return "That noise would hide the loss of one whole layer, so only larger faults are detectable."
    return f"The smallest detectable fault is like one layer's output being scaled down by {weakening:.0%}."
