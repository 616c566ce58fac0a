"""Random queries and a paged KV cache for the attention kernels."""

import torch

from serving.plugins.hopper.step.cache import Cache
from testkit.layers import reference_ops as reference


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def empty_cache(pages, heads, page_tokens, size, fp8, heads_first=False):
    """Full of NaN, in either of vLLM's orders."""
    shape = (pages, heads, page_tokens, 2 * size) if heads_first else (pages, page_tokens, heads, 2 * size)
    storage = torch.full(shape, -1, dtype=torch.int8 if fp8 else torch.int16).view(
        torch.uint8 if fp8 else torch.bfloat16
    )
    return Cache(storage if heads_first else storage.transpose(1, 2), torch.tensor(0.02), torch.tensor(0.05))


def attention_batch(kernel, requests, page_tokens, heads_first=False):
    """Starts, lengths, queries with two rows of padding, the cache and the tables. Only what is seen is not NaN."""
    counts, lengths = torch.tensor(requests, dtype=torch.int32).T.contiguous()
    needed = [-(-length // page_tokens) for _, length in requests]
    cache = empty_cache(1 + sum(needed), kernel.keys, page_tokens, kernel.size, kernel.fp8, heads_first)
    pages = (1 + torch.randperm(sum(needed))).split(needed)
    slots = []
    for own, (count, length) in zip(pages, requests, strict=True):
        seen = torch.arange(max(length - count + 1 - kernel.window, 0) if kernel.window else 0, length)
        slots.append(own[seen // page_tokens] * page_tokens + seen % page_tokens)
    slots = torch.cat(slots)
    rows = reference.stored(noise(len(slots), kernel.keys, 2 * kernel.size), 0.03 if kernel.fp8 else None)
    cache.pages[slots // page_tokens, :, slots % page_tokens] = rows.view(cache.pages.dtype)
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    tables = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int()
    return starts, lengths, noise(int(starts[-1]) + 2, kernel.queries, kernel.size), cache, tables
