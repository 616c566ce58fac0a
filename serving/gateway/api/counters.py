"""Reads counters from engines' /metrics."""

import re
from collections.abc import Sequence
from typing import TypedDict


class SpecDecodeCounters(TypedDict):
    proposed: float
    accepted: float


def spec_decode_counters(pages: Sequence[bytes]) -> SpecDecodeCounters | None:
    """The tokens that these engines' drafts have proposed and had accepted. None if they count none."""

    def values(kind: bytes) -> list[float]:
        pattern = rb"^vllm:spec_decode_num_%b_tokens_total(?:\{.*\})? (\d+(?:\.\d+)?(?:e\+\d+)?)$" % kind
        return [float(value) for page in pages for value in re.findall(pattern, page, re.MULTILINE)]

    proposed = values(b"draft")
    return SpecDecodeCounters(proposed=sum(proposed), accepted=sum(values(b"accepted"))) if proposed else None
