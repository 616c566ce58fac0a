"""What the kernels of the fused layers compute, in float32. Arguments are as for the kernels' methods."""

import torch

from testkit.layers.random_layer import activate

E4M3 = torch.float8_e4m3fn


def _unit(x, epsilon):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def norms(kernel, residual, branches, weights, stream_gain=None, last_gain=None):
    weights, stream = iter(weights), residual.float()
    if branches:
        update = branches[0].float()
        if len(branches) == 2:
            update = sum(_unit(branch, kernel.epsilon) * next(weights) for branch in branches)
        if kernel.sandwich:
            update = _unit(update, kernel.epsilon) * next(weights)
        stream = (stream + update) * (1 if stream_gain is None else stream_gain)
    *outputs, last = (_unit(stream, kernel.epsilon) * weight for weight in weights)
    return stream, *outputs, last * (1 if last_gain is None else last_gain)


def heads(kernel, projected, positions, angles, weights):
    """Queries, keys and values, before any is stored."""
    parts = projected.float().unflatten(1, (-1, kernel.size)).split([kernel.queries, kernel.keys, kernel.keys], 1)
    axes = torch.zeros(kernel.size // 2, dtype=torch.long)
    for axis, count in enumerate(kernel.spatial, 1):
        axes[axis : 3 * count : 3] = axis
    places = positions.expand(3, -1)[axes].T
    cos, sin = (half.gather(0, places)[:, None] for half in angles.chunk(2, -1))

    def rotated(x, weight):
        low, high = (_unit(x, kernel.epsilon) * weight).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    values = _unit(parts[2], kernel.epsilon) if kernel.norm_values else parts[2]
    return rotated(parts[0], weights[0]), rotated(parts[1], weights[1]), values


def stored(x, scale):
    return x.bfloat16() if scale is None else (x / scale).clamp(-448, 448).to(E4M3)


def cached(cache, slots):
    """Keys and values, as [token, head, value]."""
    page_tokens = cache.pages.shape[2]
    rows = cache.pages[slots // page_tokens, :, slots % page_tokens]
    if rows.itemsize == 2:
        return rows.float().chunk(2, -1)
    keys, values = rows.view(E4M3).float().chunk(2, -1)
    return keys * cache.key_scale, values * cache.value_scale


def attention(kernel, starts, lengths, queries, cache, tables):
    output, page_tokens = torch.zeros_like(queries, dtype=torch.float32), cache.pages.shape[2]
    for first, stop, length, table in zip(starts.tolist(), starts[1:].tolist(), lengths.tolist(), tables, strict=False):
        for row in range(first, stop):
            end = length - (stop - 1 - row)
            seen = torch.arange(max(end - kernel.window, 0) if kernel.window else 0, end)
            keys, values = cached(cache, table[seen // page_tokens].long() * page_tokens + seen % page_tokens)
            groups = queries[row].float().unflatten(0, (kernel.keys, -1))
            shares = (torch.einsum("hgd,thd->hgt", groups, keys) * kernel.scale).softmax(-1)
            output[row] = torch.einsum("hgt,thd->hgd", shares, values).flatten(0, 1)
    return output.flatten(1)


def unquantized(kernel, x, weight):
    product = x.float() @ weight.float().T
    return activate(kernel.activation, *product.chunk(2, -1)) if kernel.activation.gated else product
