"""Random queries and a paged KV cache for the attention kernels."""

import torch

from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from serving.plugins.hopper.ops.attention.sparse_mla import TOKEN_BYTES, SelectedTokens
from serving.plugins.hopper.ops.sizes import cdiv
from testkit.layers import reference_ops as reference


def randn_bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def empty_cache(pages, heads, page_tokens, size, fp8, heads_first=False):
    """Returns a cache filled with NaN, in vLLM's NHD or HND layout."""
    shape = (pages, heads, page_tokens, 2 * size) if heads_first else (pages, page_tokens, heads, 2 * size)
    storage = torch.full(shape, -1, dtype=torch.int8 if fp8 else torch.int16).view(
        torch.uint8 if fp8 else torch.bfloat16
    )
    return KvCache(storage if heads_first else storage.transpose(1, 2), torch.tensor(0.02), torch.tensor(0.05))


def attention_batch(op, requests, page_tokens, heads_first=False):
    """Returns query_start_loc, seq_lens, queries with two rows of padding, the cache and the block table.

    `requests` has each one's new tokens and total length. Cache entries that no query attends to are NaN.
    """
    counts, lengths = torch.tensor(requests, dtype=torch.int32).T.contiguous()
    needed = [cdiv(length, page_tokens) for _, length in requests]
    cache = empty_cache(1 + sum(needed), op.num_kv_heads, page_tokens, op.head_size, op.fp8, heads_first)
    pages = (1 + torch.randperm(sum(needed))).split(needed)
    slots = []
    for own, (count, length) in zip(pages, requests, strict=True):
        seen = torch.arange(max(length - count + 1 - op.window, 0) if op.window else 0, length)
        slots.append(own[seen // page_tokens] * page_tokens + seen % page_tokens)
    slots = torch.cat(slots)
    rows = reference.to_cache_dtype(randn_bf16(len(slots), op.num_kv_heads, 2 * op.head_size), 0.03 if op.fp8 else None)
    cache.pages[slots // page_tokens, :, slots % page_tokens] = rows.view(cache.pages.dtype)
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    block_table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int()
    return starts, lengths, randn_bf16(int(starts[-1]) + 2, op.num_heads, op.head_size), cache, block_table


def mla_tokens(count, smallest_exponent=-9):
    """Returns random rows of an fp8_ds_mla cache, whose scales are three adjacent powers of two."""
    values = (torch.randn(count, 512, dtype=torch.float32) * 100).clamp(-448, 448).to(reference.E4M3)
    scales = 2.0 ** torch.randint(smallest_exponent, smallest_exponent + 3, (count, 4)).float()
    return torch.cat([part.view(torch.uint8) for part in (values, scales, randn_bf16(count, 64))], 1)


def sparse_mla_batch(op, requests, page_tokens=64, smallest_exponent=-9):
    """Returns the arguments of `op.run`. `requests` has each one's new tokens and total length.

    A long context's indices are shuffled and have gaps. Pages lie apart, and what holds no token is NaN.
    """
    needed = [cdiv(length, page_tokens) for _, length in requests]
    cache = torch.full((1 + sum(needed), 2, page_tokens, TOKEN_BYTES), 255, dtype=torch.uint8)[:, 1]
    pages, positions, row_requests, indices = (1 + torch.randperm(sum(needed))).split(needed), [], [], []
    for request, (own, (count, length)) in enumerate(zip(pages, requests, strict=True)):
        tokens = torch.arange(length)
        cache[own[tokens // page_tokens], tokens % page_tokens] = mla_tokens(length, smallest_exponent)
        for end in range(length - count + 1, length + 1):
            chosen = torch.randperm(end)[: op.top_k]
            if end > op.top_k:
                chosen[:40] = -1
            indices.append(torch.nn.functional.pad(chosen, (0, op.top_k - len(chosen)), value=-1))
            positions.append(end % 50)
            row_requests.append(request)
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int()
    padded_table = torch.nn.functional.pad(table, (0, 3))[:, :-3]
    selected = SelectedTokens(torch.stack(indices).int(), torch.tensor(row_requests).int(), padded_table, cache)
    latent = randn_bf16(len(indices), op.num_heads, 512) * 2.0 ** (-9 - smallest_exponent)
    rope = randn_bf16(len(indices), op.num_heads, 256)[..., 192:]
    return latent, rope, torch.tensor(positions), randn_bf16(50, 64), selected
