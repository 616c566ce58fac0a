"""Float32 references for the ops of the fused layers. Each takes the op, and then the arguments of its `run`."""

import math

import torch

from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNorm
from serving.plugins.hopper.ops.moe.router import RouterTopK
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

    def transformed(x, weight):
        x = _rms_norm(x, op.epsilon) * weight if op.norm is QkNorm.WEIGHTED else x
        if op.rope:
            cos, sin = (half.gather(0, places)[:, None] for half in cos_sin.chunk(2, -1))
            low, high = x.chunk(2, -1)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        return _rms_norm(x, op.epsilon) if op.norm is QkNorm.WEIGHTLESS else x

    tuning = 1 + op.temperature * ((places[:, :1, None] + 1) // op.temperature_interval).float().log1p()
    values = _rms_norm(parts[2], op.epsilon) if op.norm_values else parts[2]
    return transformed(parts[0], weights[0]) * tuning, transformed(parts[1], weights[1]), values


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


def read_mla_cache(cache, slots):
    """Returns the latents and the rotated keys of an fp8_ds_mla cache."""
    rows = cache[slots // cache.shape[1], slots % cache.shape[1]]
    values, scales, keys = (part.contiguous() for part in rows.split([512, 16, 128], 1))
    latents = values.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return latents, keys.view(torch.bfloat16).float()


def interleaved_rope(x, positions, cos_sin):
    cos, sin = cos_sin[positions, None].float().chunk(2, -1)
    even, odd = x[..., ::2].float(), x[..., 1::2].float()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def sparse_attention(scale, latent_queries, rotated_queries, selected):
    """Returns the output, and its base-2 log-sum-exp."""
    outputs, sums, page_tokens = [], [], selected.cache.shape[1]
    for row, indices in enumerate(selected.indices.long()):
        seen, table = indices[indices >= 0], selected.block_table[selected.row_requests[row]].long()
        latents, keys = read_mla_cache(selected.cache, table[seen // page_tokens] * page_tokens + seen % page_tokens)
        logits = (latent_queries[row].float() @ latents.T + rotated_queries[row].float() @ keys.T) * scale
        outputs.append(logits.softmax(-1) @ latents)
        sums.append(logits.logsumexp(-1) / math.log(2))
    return torch.stack(outputs), torch.stack(sums)


def sparse_mla(op, latent_queries, rope_queries, positions, cos_sin, selected):
    return sparse_attention(op.scale, latent_queries, interleaved_rope(rope_queries, positions, cos_sin), selected)[0]


def select_topk(op, logits, expert_scales=None, bias=None):
    scores = logits.double().sigmoid() if op.sigmoid else logits.double().softmax(-1)
    ids = (
        (logits if bias is None else scores + bias)
        .argsort(dim=-1, descending=True, stable=True)[:, : op.top_k]
        .contiguous()
    )
    weights = scores.gather(1, ids)
    weights = weights / (weights.sum(-1, keepdim=True) if op.renormalize else 1) * op.scale
    return weights.float() * (1 if expert_scales is None else expert_scales[ids]), ids


def router_topk(op, hidden, gate, expert_scales=None, bias=None):
    return select_topk(op, hidden.double() @ gate.double().T, expert_scales, bias)


def add_shared_expert(_op, routed, shared, hidden, gate=None):
    return routed.float() + shared.float() * (1 if gate is None else (hidden.float() @ gate.float().T).sigmoid())


def batched_linear(_op, x, weights):
    return torch.einsum("tbc,brc->tbr", x.float(), weights.float())


def softmax_topk(hidden, gate, top_k, renormalize, expert_scales=None):
    return router_topk(RouterTopK(*gate.shape, top_k, renormalize), hidden, gate, expert_scales)


def bf16_linear(op, x, weight):
    product = x.float() @ weight.float().T
    return activate(op.activation, *product.chunk(2, -1)) if op.activation.gated else product
