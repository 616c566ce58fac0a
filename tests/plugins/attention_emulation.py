"""As kernel_emulation.py, for the attention kernels."""

import itertools
import math
from types import SimpleNamespace

import torch

from serving.plugins.hopper.ops.attention.kv_cache import KvCache
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNorm
from serving.plugins.hopper.ops.attention.sparse_mla import TOKEN_BYTES, SelectedTokens
from testkit.layers import reference_ops as reference
from tests.plugins.kernel_emulation import emulation, memory, scalar


def _kv_cache(k, kv_heads, pages):
    cache = k.cache.view(reference.E4M3) if k.FP8 else k.cache
    strides = [16 // cache.itemsize * stride for stride in (k.page_stride, k.head_stride, k.token_stride)]
    paged = cache.as_strided((pages, kv_heads, k.page_tokens, 2 * k.HEAD_SIZE), (*strides, 1))
    return KvCache(paged, scalar(k.key_scale), scalar(k.value_scale))


def write_cache(cache, slots, keys, values, fp8):
    page_tokens = cache.pages.shape[2]
    for half, new, scale in zip(cache.pages.chunk(2, -1), (keys, values), cache[1:], strict=True):
        rounded = reference.to_cache_dtype(new.float(), scale if fp8 else None)
        half.view(torch.uint8)[slots // page_tokens, :, slots % page_tokens] = rounded.view(torch.uint8)


@emulation
def qk_norm_rope_cache(k):
    op = SimpleNamespace(head_size=k.HEAD_SIZE, num_heads=k.Q_HEADS, num_kv_heads=k.KV_HEADS, epsilon=k.EPSILON)
    op.norm_values, op.mrope_sections = k.NORM_VALUES, (k.MROPE_H, k.MROPE_W)
    op.norm = QkNorm.WEIGHTED if k.WEIGHTED_NORM else QkNorm.WEIGHTLESS if k.WEIGHTLESS_NORM else QkNorm.NONE
    op.rope, op.temperature, op.temperature_interval = k.ROPE, k.TEMPERATURE, k.TEMPERATURE_INTERVAL
    positions = k.positions.as_strided((3, k.tokens), (k.axis_stride, 1))
    qkv = memory(k.qkv, k.tokens, (k.Q_HEADS + 2 * k.KV_HEADS) * k.HEAD_SIZE)
    cos_sin = memory(k.cos_sin, int(positions.max()) + 1, k.HEAD_SIZE) if k.ROPE else None
    weights = [memory(each, k.HEAD_SIZE) if k.WEIGHTED_NORM else None for each in (k.query_weight, k.key_weight)]
    queries, keys, values = reference.qk_norm_rope(op, qkv, positions, cos_sin, weights)
    memory(k.queries, *queries.shape).copy_(reference.to_cache_dtype(queries, scalar(k.query_scale)))
    if not k.KV_HEADS:
        return
    slots = memory(k.slots, k.slot_count)[: k.tokens]
    (rows,) = torch.where(slots >= 0)
    cache = _kv_cache(k, k.KV_HEADS, int(slots.max()) // k.page_tokens + 1)
    write_cache(cache, slots[rows], keys[rows], values[rows], k.FP8)


@emulation
def split_kv_plan(k):
    """Halves a context of over 32 tokens while splits are left. The kernel's own cuts are checked on a GPU."""
    starts, lengths = memory(k.query_start_loc, k.requests + 1).tolist(), memory(k.seq_lens, k.requests).tolist()
    splits, row_splits, spare = [], [], k.target_splits
    for row in range(k.rows):
        request, member, rows, begin, end = 0, 0, 1, 0, 0
        if row < starts[-1]:
            request = max(index for index, start in enumerate(starts) if start <= row)
            member, later = (row - starts[request]) % k.pack, starts[request + 1] - 1 - row
            rows, own_end = min(k.pack, later + 1), lengths[request] - later
            begin, end = max(own_end - k.window, 0) if k.window else 0, max(own_end + rows - 1, 0)
        if member:
            row_splits.append([row_splits[-1][0] + 1, row_splits[-1][1]])
            continue
        cuts = [begin, (begin + end) // 2, end] if end - begin > 32 and spare else [begin, end]
        spare -= len(cuts) - 2
        row_splits.append([len(splits) * k.pack, len(cuts) - 1])
        splits += [[~row if len(cuts) > 2 else row, request, *cut, rows, end] for cut in itertools.pairwise(cuts)]
    count = k.rows + k.target_splits
    memory(k.splits, count, 8)[:, :6] = torch.tensor(splits + [[0, -1, 0, 0, 0, 0]] * (count - len(splits)))
    memory(k.row_splits, k.rows, 2).copy_(torch.tensor(row_splits))


@emulation
def decode_attention(k):
    (kv_heads, count), size = k.grid, k.HEAD_SIZE
    heads = (kv_heads, k.GROUP)
    for index, (marked_row, request, begin, end, rows, context_end, *_) in enumerate(
        memory(k.splits, count, 8).tolist()
    ):
        for member in range(rows if request >= 0 else 0):
            row, own_end = max(marked_row, ~marked_row) + member, context_end - (rows - 1 - member)
            if begin == end:
                memory(k.output, row + 1, *heads, size)[row] = 0
                continue
            tokens = torch.arange(max(begin, own_end - k.WINDOW if k.WINDOW else 0), min(end, own_end))
            entries = request * k.table_stride + tokens // k.page_tokens
            pages = memory(k.block_table, int(entries.max()) + 1)[entries].long()
            cache = _kv_cache(k, kv_heads, int(pages.max()) + 1)
            keys, values = reference.read_cache(cache, pages * k.page_tokens + tokens % k.page_tokens)
            logits = torch.einsum("hgd,thd->hgt", memory(k.queries, row + 1, *heads, size)[row].float(), keys) * k.SCALE
            result = torch.einsum("hgt,thd->hgd", logits.softmax(-1), values)
            if marked_row < 0:
                memory(k.partials, count, k.PACK, *heads, size)[index, member] = result
                memory(k.lse, count, k.PACK, *heads)[index, member] = logits.logsumexp(-1) / math.log(2)
            else:
                memory(k.output, row + 1, *heads, size)[row] = result


@emulation
def split_kv_combine(k):
    rows, heads = k.grid[1], k.row_slices * 128 // k.HEAD_SIZE
    even = [(row * k.even_splits, k.even_splits) for row in range(rows)]
    for row, (first, count) in enumerate(even if k.row_splits is None else memory(k.row_splits, rows, 2).tolist()):
        if count != 1:
            end = first + (count - 1) * k.pack + 1
            weights = (memory(k.lse, end, heads, 1)[first :: k.pack] * math.log(2)).softmax(0)
            partials = memory(k.partials, end, heads, k.HEAD_SIZE)[first :: k.pack]
            memory(k.output, rows, heads, k.HEAD_SIZE)[row] = (weights * partials).sum(0)


@emulation
def sparse_mla(k):
    splits, rows, heads = *k.grid[:2], 8 * k.grid[2]
    assert k.top_k <= k.MAX_SPLIT_TOKENS * splits and k.prefetches in (0, 1)
    positions, requests = memory(k.positions, rows), memory(k.row_requests, rows)
    table = k.block_table.as_strided((int(requests.max()) + 1, k.table_width), (k.table_stride, 1))
    cache = k.cache.as_strided((int(table.max()) + 1, k.page_tokens, TOKEN_BYTES), (16 * k.page_stride, TOKEN_BYTES, 1))
    rope = k.rope_queries.as_strided((rows, heads, 64), (2 * heads * k.rope_stride, 2 * k.rope_stride, 1))
    rotated = reference.interleaved_rope(rope, positions, memory(k.cos_sin, int(positions.max()) + 1, 64))
    for split, indices in enumerate(memory(k.selected, rows, splits, k.top_k // splits).unbind(1)):
        selected = SelectedTokens(indices, requests, table, cache)
        result, lse = reference.sparse_attention(k.SCALE, memory(k.latent_queries, rows, heads, 512), rotated, selected)
        if splits == 1:
            memory(k.output, rows, heads, 512).copy_(result)
        else:
            memory(k.partials, rows, splits, heads, 512)[:, split] = result
            memory(k.lse, rows, splits, heads)[:, split] = lse.clamp_min(-3e38)
