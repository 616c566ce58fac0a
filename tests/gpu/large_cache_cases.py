"""As fused_layer_cases.py, on the last pages of a cache that fills the card. Every other page holds NaN."""

import itertools
import json

import torch

from serving.plugins.hopper.runtime import compile_variants
from serving.plugins.hopper.step.cache import Cache
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import attention_batch, empty_cache, noise
from testkit.layers.random_layer import relative_error
from tests.gpu.fused_layer_cases import ATTENTIONS, HEADS, attended

REQUESTS = [(1, 17), (1, 1040), (1, 5000)]
PAGE_TOKENS, TOKENS = 16, 77


def as_cache(memory, small):
    """All the memory, in the layout of a small cache; and the page at which a copy of that one would end it."""
    pages = small.pages
    count = len(memory) // (pages.stride(0) * pages.itemsize)
    whole = memory.view(pages.dtype).as_strided((count, *pages.shape[1:]), pages.stride())
    return Cache(whole, *small[1:]), count - len(pages)


def as_bytes(pages):
    return pages.view(torch.uint8)


def attention_cases(memory):
    for kernel, heads_first in itertools.product(ATTENTIONS, (False, True)):
        starts, lengths, queries, small, tables = attention_batch(kernel, REQUESTS, PAGE_TOKENS, heads_first)
        cache, first = as_cache(memory, small)
        cache.pages[first:] = small.pages
        expected = reference.attention(kernel, starts, lengths, queries, small, tables).view(-1, kernel.size)
        # Where an offset that is counted in 16 bytes would wrap around in a signed 32-bit number.
        wrapped = first % (2**35 // (small.pages.stride(0) * small.pages.itemsize))
        for name, page in (("attention", first), ("control", wrapped)):
            result = attended(kernel, starts, lengths, queries, cache, tables + page).view(-1, kernel.size)
            yield f"{name}: {kernel}, {heads_first=}", relative_error(result, expected)
        as_bytes(cache.pages[first:]).fill_(255)


def write_cases(memory):
    """Against the same write to a small cache, which fused_layer_cases.py compares with float32."""
    for kernel, heads_first in itertools.product(HEADS, (False, True)):
        small = empty_cache(9, kernel.keys, PAGE_TOKENS, kernel.size, kernel.fp8, heads_first)
        cache, first = as_cache(memory, small)
        positions = torch.randint(0, 500, (3, TOKENS) if any(kernel.spatial) else (TOKENS,))
        projected = noise(TOKENS, (kernel.queries + 2 * kernel.keys) * kernel.size)
        inputs = (projected, positions, noise(500, kernel.size), (noise(kernel.size), noise(kernel.size)))
        slots = torch.randperm(9 * PAGE_TOKENS)[:TOKENS]
        far_slots = slots + first * PAGE_TOKENS
        # The kernel reads slots and positions without waiting for the launch before it.
        torch.cuda.synchronize()
        kernel.prepare(*inputs, small, slots)
        kernel.prepare(*inputs, cache, far_slots)
        name = f"{kernel}, {heads_first=}"
        yield f"wrong bytes: {name}", int((as_bytes(cache.pages[first:]) != as_bytes(small.pages)).sum())
        yield (
            f"unwritten tokens: {name}",
            TOKENS - int(reference.cached(small, slots)[0].isfinite().all(2).all(1).sum()),
        )
        as_bytes(cache.pages[first:]).fill_(255)
    yield "GiB with stray writes", sum(bool(part.min() != 255) for part in memory.split(2**30))


if __name__ == "__main__":
    torch.manual_seed(0)
    compile_variants([*(each for kernel in ATTENTIONS for each in kernel.variants), *(each.variant for each in HEADS)])
    with torch.device("cuda"):
        size = torch.cuda.mem_get_info()[0] // 2**30 - 8
        memory = torch.full((size * 2**30,), 255, dtype=torch.uint8)
        print(json.dumps({"GiB": size, **dict(attention_cases(memory)), **dict(write_cases(memory))}))
