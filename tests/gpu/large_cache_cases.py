"""As fused_layer_cases.py, on the last pages of a cache that fills the GPU. Every other page holds NaN."""

import itertools
import json

import torch

from serving.plugins.hopper.jit.launch import compile_kernels
from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from testkit.layers import reference_ops as reference
from testkit.layers.attention_inputs import attention_batch, empty_cache, randn_bf16
from testkit.layers.random_layer import relative_error
from tests.gpu.fused_layer_cases import ATTENTIONS, QK_NORM_ROPES, plan_and_attend

REQUESTS = [(1, 17), (1, 1040), (1, 5000)]
PAGE_TOKENS, TOKENS = 16, 77


def as_cache(memory, small):
    """Returns `memory` as a cache with `small`'s layout, and the first of its last `len(small.pages)` pages."""
    pages = small.pages
    count = len(memory) // (pages.stride(0) * pages.itemsize)
    whole = memory.view(pages.dtype).as_strided((count, *pages.shape[1:]), pages.stride())
    return KvCache(whole, *small[1:]), count - len(pages)


def as_bytes(pages):
    return pages.view(torch.uint8)


def attention_cases(memory):
    for op, heads_first in itertools.product(ATTENTIONS, (False, True)):
        starts, lengths, queries, small, block_table = attention_batch(op, REQUESTS, PAGE_TOKENS, heads_first)
        cache, first = as_cache(memory, small)
        cache.pages[first:] = small.pages
        expected = reference.attention(op, starts, lengths, queries, small, block_table).view(-1, op.head_size)
        # Where an offset that is counted in 16 bytes would wrap around in a signed 32-bit number.
        wrapped = first % (2**35 // (small.pages.stride(0) * small.pages.itemsize))
        for name, page in (("attention", first), ("control", wrapped)):
            result = plan_and_attend(op, starts, lengths, queries, cache, block_table + page).view(-1, op.head_size)
            yield f"{name}: {op}, {heads_first=}", relative_error(result, expected)
        as_bytes(cache.pages[first:]).fill_(255)


def write_cases(memory):
    """Compares with the same write to a small cache, which fused_layer_cases.py compares with float32."""
    for op, heads_first in itertools.product(QK_NORM_ROPES, (False, True)):
        small = empty_cache(9, op.num_kv_heads, PAGE_TOKENS, op.head_size, op.fp8, heads_first)
        cache, first = as_cache(memory, small)
        positions = torch.randint(0, 500, (3, TOKENS) if any(op.mrope_sections) else (TOKENS,))
        qkv = randn_bf16(TOKENS, (op.num_heads + 2 * op.num_kv_heads) * op.head_size)
        inputs = (qkv, positions, randn_bf16(500, op.head_size), (randn_bf16(op.head_size), randn_bf16(op.head_size)))
        slots = torch.randperm(9 * PAGE_TOKENS)[:TOKENS]
        far_slots = slots + first * PAGE_TOKENS
        # The kernel reads slots and positions without waiting for the launch before it.
        torch.cuda.synchronize()
        op.run(*inputs, small, slots)
        op.run(*inputs, cache, far_slots)
        name = f"{op}, {heads_first=}"
        yield f"wrong bytes: {name}", int((as_bytes(cache.pages[first:]) != as_bytes(small.pages)).sum())
        yield (
            f"unwritten tokens: {name}",
            TOKENS - int(reference.read_cache(small, slots)[0].isfinite().all(2).all(1).sum()),
        )
        as_bytes(cache.pages[first:]).fill_(255)
    yield "GiB with stray writes", sum(bool(part.min() != 255) for part in memory.split(2**30))


if __name__ == "__main__":
    torch.manual_seed(0)
    compile_kernels([*(each for op in ATTENTIONS for each in op.kernels), *(each.kernel for each in QK_NORM_ROPES)])
    with torch.device("cuda"):
        size = torch.cuda.mem_get_info()[0] // 2**30 - 8
        memory = torch.full((size * 2**30,), 255, dtype=torch.uint8)
        print(json.dumps({"GiB": size, **dict(attention_cases(memory)), **dict(write_cases(memory))}))
