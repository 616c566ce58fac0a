"""Estimates a request's tokens from its body.

The estimate sets its queue position and the size of its reservation. It is billed only if the engine reports no usage.
"""

import re

import msgspec

from serving.gateway.api import values
from serving.gateway.api.json_body import Fields
from serving.gateway.api.prompts import list_shape
from serving.gateway.api.routes import CHAT, COMPLETIONS, RESPONSES, Route

DEFAULT_CONTEXT = 2**17
"""The assumed `max_model_len` of an engine that does not report one."""
UNBOUNDED = 2**48

_BYTES_PER_TOKEN = 4
_MAX_TEMPLATE_TOKENS = 128
_MEDIA_TOKENS, _MAX_MEDIA_TOKENS, _MIN_MEDIA_BYTES_PER_TOKEN = 1000, 16384, 32
_MAX_N = 2**20
_DEFAULT_COMPLETION_TOKENS = 16
_PROMPT_FIELDS = frozenset(("messages", "prompt", "input", "system", "instructions", "tools"))
_POOLED_FIELDS = ("input", "documents", "items", "text_2", "data_2")
_QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
_PROMPT_FIRST_BYTES = b'"[{'

_MIN_SAMPLED_BYTES, _SAMPLES = 16384, 16
_BASE64 = re.compile(rb"(?:[A-Za-z0-9+/]|\\/){64}")
_MEDIA_KEY = re.compile(rb'"(?:[a-z_]*url|(?:file_)?data)"\s*:\s*"\Z')


class Demand(msgspec.Struct, gc=False):
    """The tokens that a request may use. Prompt counts cover all sequences, and each prompt has `n` sequences."""

    sequences: int = 1
    prompt_tokens: int = 0
    """The best estimate."""
    max_prompt_tokens: int = 0
    """An upper bound: a tokenizer produces at most one token per byte."""
    max_tokens: int | None = 0
    """The output limit per sequence. None if only the context length limits it."""
    max_tokens_field: str = ""
    streamed: bool = False
    background: bool = False
    hides_output: bool = False
    """The engine may generate tokens that its stream never shows."""
    beam_search: bool = False

    def max_prompt(self, context: int | None) -> int:
        if not context and self.max_prompt_tokens < UNBOUNDED:
            return self.max_prompt_tokens
        return min(self.max_prompt_tokens, self.sequences * (context or DEFAULT_CONTEXT))

    def max_output(self, context: int | None) -> int:
        """Returns the most output tokens per sequence."""
        if self.max_tokens is None:
            return context or DEFAULT_CONTEXT
        return min(self.max_tokens, context or UNBOUNDED)


def read_demand(route: Route, fields: Fields, body: bytes | bytearray) -> Demand:
    if route.pools:
        documents = max([_count_prompts(fields, name) for name in _POOLED_FIELDS])
        # A query is scored with each document.
        size = len(body) + (documents - 1) * sum([len(fields[name]) for name in _QUERY_FIELDS if name in fields])
        return Demand(documents, *_prompt_tokens(body, size, size + documents * _MAX_TEMPLATE_TOKENS))
    if not route.generates:
        return Demand(streamed=values.boolean(fields, "stream"))
    prompts = n = 1
    if route is CHAT or route is COMPLETIONS:
        n = min(max(values.integer(fields, "n") or 1, 1), _MAX_N)
    if route is COMPLETIONS:
        prompts = sum([_count_prompts(fields, name) for name in ("prompt", "prompt_embeds") if name in fields]) or 1
    size = sum([len(fields[name]) for name in _PROMPT_FIELDS.intersection(fields)])
    estimate, maximum = _prompt_tokens(body, size, len(body) + prompts * _MAX_TEMPLATE_TOKENS)
    demand = Demand(
        prompts * n, estimate * n, maximum * n, *_max_tokens(route, fields), values.boolean(fields, "stream")
    )
    demand.hides_output = "include_reasoning" in fields and not values.boolean(fields, "include_reasoning")
    demand.beam_search = "use_beam_search" in fields and values.boolean(fields, "use_beam_search")
    if route is RESPONSES:
        demand.background = values.boolean(fields, "background")
        if values.string(fields, "previous_response_id"):
            demand.max_prompt_tokens = UNBOUNDED
    return demand


def _max_tokens(route: Route, fields: Fields) -> tuple[int | None, str]:
    name = "max_output_tokens" if route is RESPONSES else "max_tokens"
    if route is CHAT and values.integer(fields, "max_completion_tokens") is not None:
        name = "max_completion_tokens"
    if (given := values.integer(fields, name)) is None:
        return _DEFAULT_COMPLETION_TOKENS if route is COMPLETIONS else None, name
    return min(max(given, 1), UNBOUNDED), name


def _count_prompts(fields: Fields, name: str) -> int:
    """A list of token ids is one prompt."""
    if (raw := fields.get(name)) is None:
        return 1
    items, first = list_shape(raw)
    return items if items > 1 and first in _PROMPT_FIRST_BYTES else 1


def _prompt_tokens(body: bytes | bytearray, size: int, max_size: int) -> tuple[int, int]:
    """Returns an estimate and an upper bound. Base64 media is counted apart, as its size says little of its tokens."""
    if len(body) < _MIN_SAMPLED_BYTES:
        return size // _BYTES_PER_TOKEN, max_size + _MAX_MEDIA_TOKENS * body.count(b"base64")
    media = _media_sizes(body)
    estimate = max(size - sum(media), 0) // _BYTES_PER_TOKEN + _MEDIA_TOKENS * len(media)
    return estimate, max_size + sum(
        [max(_MAX_MEDIA_TOKENS, each // _MIN_MEDIA_BYTES_PER_TOKEN) - each for each in media]
    )


def _media_sizes(body: bytes | bytearray) -> list[int]:
    """Find base64 media by sampling the body, and return their sizes. Media that no sample hits counts as text."""
    sizes, end, step = [], 0, len(body) // _SAMPLES
    for at in range(step // 2, step * _SAMPLES, step):
        if at >= end and _BASE64.match(body, at):
            start, end = body.rfind(b'"', 0, at) + 1, body.find(b'"', at)
            if _MEDIA_KEY.search(body, max(start - 64, 0), start):
                sizes.append(end - start)
    return sizes
