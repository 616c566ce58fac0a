"""How far past its noise floor a right server may be."""

from serving.catalog.references import ErrorStats, Reference

# Fewer tokens scatter more, so the parts that score few allow more.
_MANY_TOKENS, _FEW_TOKENS = 2.0, 3.0
_HIGH_PERCENTILE = 2.5
_SPARE_DISAGREEMENT = 0.02
# For want of a floor: 16-bit rounding stays below the first, and 4-bit activations below the second.
MAX_16_BIT_DECODE_ERROR, MAX_4_BIT_DECODE_ERROR = 0.1, 1.0


def error_limits(floor: ErrorStats) -> ErrorStats:
    disagreement = _MANY_TOKENS * floor.disagreement + _SPARE_DISAGREEMENT
    return ErrorStats(_MANY_TOKENS * floor.mean, _HIGH_PERCENTILE * floor.high, disagreement)


def small_sample_limit(floor: ErrorStats) -> float:
    return _FEW_TOKENS * floor.mean


def smallest_weakening(reference: Reference) -> float:
    return reference.weakening_seen_at(error_limits(reference.floor).mean)


def describe_sensitivity(reference: Reference) -> str:
    if (weakening := smallest_weakening(reference)) >= 1:
        return "That noise would hide the loss of one whole layer, so only larger faults can be seen."
    return f"The smallest fault that can be seen is about that of one layer being {weakening:.0%} weak."
