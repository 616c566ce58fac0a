"""Parses the samples that the gateway needs from an engine's /metrics page."""

import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_PROPOSED = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


class SpecDecodeCounters(TypedDict):
    proposed: float
    accepted: float


def parse_samples(page: bytes, names: Sequence[str]) -> Iterator[Sample]:
    """Yields the samples of these metrics, skipping malformed lines and values that are negative or not finite.

    The parser is pure Python, and a whole page would stall the event loop, so it gets only the matching lines.
    """
    prefixes = tuple(name.encode() for name in names)
    for line in page.splitlines():
        if not line.startswith(prefixes):
            continue
        try:
            samples = [sample for family in text_string_to_metric_families(line.decode()) for sample in family.samples]
            yield from [each for each in samples if each.name in names and 0 <= float(each.value) < math.inf]
        except (ValueError, IndexError, OverflowError):
            continue


def spec_decode_counters(pages: Sequence[bytes]) -> SpecDecodeCounters | None:
    """Sums the proposed and accepted draft tokens over these pages. None if no engine uses speculative decoding."""
    totals: dict[str, float] = {}
    for page in pages:
        for sample in parse_samples(page, (_PROPOSED, _ACCEPTED)):
            totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
    if _PROPOSED not in totals:
        return None
    return SpecDecodeCounters(proposed=totals[_PROPOSED], accepted=totals.get(_ACCEPTED, 0))
