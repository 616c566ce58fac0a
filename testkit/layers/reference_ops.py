"""Float32 references for the ops of the fused layers. Each takes the op, and then the arguments of its `run`."""

import torch

from testkit.layers.random_layer import activate

E4M3 = torch.float8_e4m3fn


def _rms_norm(x, epsilon):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def add_rms_norm(op, residual, branches, weights, residual_scale=None, last_output_scale=None):
    weights, total = iter(weights), residual.float()
    if branches:
        update = branches[0].float()
        if len(branches) == 2:
            update = sum(_rms_norm(branch, op.epsilon) * next(weights) for branch in branches)
        if op.sandwich:
            update = _rms_norm(update, op.epsilon) * next(weights)
        total = (total + update) * (1 if residual_scale is None else residual_scale)
    *outputs, last = (_rms_norm(total, op.epsilon) * weight for weight in weights)
    return total, *outputs, last * (1 if last_output_scale is None else last_output_scale)


def qk_norm_rope(op, qkv, positions, cos_sin, weights):
    """Returns the queries, keys and values, before any is rounded."""
    parts = qkv.float().unflatten(1, (-1, op.head_size)).split([op.num_heads, op.num_kv_heads, op.num_kv_heads], 1)
    axes = torch.zeros(op.head_size // 2, dtype=torch.long)
    for axis, count in enumerate(op.mrope_sections, 1):
        axes[axis : 3 * count : 3] = axis
    places = positions.expand(3, -1)[axes].T
    cos, sin = (half.gather(0, places)[:, None] for half in cos_sin.chunk(2, -1))

    def rotated(x, weight):
        low, high = (_rms_norm(x, op.epsilon) * weight).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    values = _rms_norm(parts[2], op.epsilon) if op.norm_values else parts[2]
    return rotated(parts[0], weights[0]), rotated(parts[1], weights[1]), values


def to_cache_dtype(x, scale):
    return x.bfloat16() if scale is None else (x / scale).clamp(-448, 448).to(E4M3)


def read_cache(cache, slots):
    """Returns the keys and the values, as [tokens, heads, head_size]."""
    page_tokens = cache.pages.shape[2]
    rows = cache.pages[slots // page_tokens, :, slots % page_tokens]
    if rows.itemsize == 2:
        return rows.float().chunk(2, -1)
    keys, values = rows.view(E4M3).float().chunk(2, -1)
    return keys * cache.key_scale, values * cache.value_scale


def attention(op, starts, lengths, queries, cache, block_table):
    output, page_tokens = torch.zeros_like(queries, dtype=torch.float32), cache.pages.shape[2]
    for first, stop, length, table in zip(
        starts.tolist(), starts[1:].tolist(), lengths.tolist(), block_table, strict=False
    ):
        for row in range(first, stop):
            end = length - (stop - 1 - row)
            seen = torch.arange(max(end - op.window, 0) if op.window else 0, end)
            keys, values = read_cache(cache, table[seen // page_tokens].long() * page_tokens + seen % page_tokens)
            groups = queries[row].float().unflatten(0, (op.num_kv_heads, -1))
            probs = (torch.einsum("hgd,thd->hgt", groups, keys) * op.scale).softmax(-1)
            output[row] = torch.einsum("hgt,thd->hgd", probs, values).flatten(0, 1)
    return output.flatten(1)


def softmax_topk(hidden, gate, top_k, renormalize, expert_scales=None):
    probs, ids = (hidden.double() @ gate.double().T).softmax(-1).sort(descending=True, stable=True)
    weights = probs[:, :top_k] / (probs[:, :top_k].sum(-1, keepdim=True) if renormalize else 1)
    return weights.float() * (1 if expert_scales is None else expert_scales[ids[:, :top_k]]), ids[:, :top_k]


def bf16_linear(op, x, weight):
    product = x.float() @ weight.float().T
    return activate(op.activation, *product.chunk(2, -1)) if op.activation.gated else product
