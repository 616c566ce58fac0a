"""Finds the token counts in a response of any of the APIs, without parsing the whole body."""

import re
from typing import NamedTuple

_WINDOW_BYTES = 640
_COUNTS = re.compile(rb'"([a-z_]+)_tokens": ?(\d{1,12})')
# The fast path: vLLM's exact field order for a chat or a completion.
_VLLM_USAGE = re.compile(
    rb'"usage":\{"prompt_tokens":(\d{1,12}),"total_tokens":\d+,"completion_tokens":(\d{1,12})'
    rb'(?:\}|,"prompt_tokens_details":(?:null|\{"cached_tokens":(\d{1,12})))'
)


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int


NO_USAGE = Usage(0, 0, 0)


def find_usage(body: bytes) -> Usage | None:
    # Inside a JSON string the quotes would be escaped, so generated text cannot pass for this field.
    if (start := body.rfind(b'"usage":')) < 0:
        return None
    if match := _VLLM_USAGE.match(body, start):
        return Usage(int(match[1]), int(match[2]), int(match[3] or 0))
    counts = dict(reversed(_COUNTS.findall(body, start, start + _WINDOW_BYTES)))
    if (prompt := counts.get(b"prompt") or counts.get(b"input")) is None:
        return None
    # Anthropic's input_tokens leaves out what was read from the cache or written to it.
    read, written = int(counts.get(b"cache_read_input", 0)), int(counts.get(b"cache_creation_input", 0))
    completion = counts.get(b"completion") or counts.get(b"output", 0)
    return Usage(int(prompt) + read + written, int(completion), int(counts.get(b"cached", read)))
