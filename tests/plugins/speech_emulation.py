"""Emulations of the speech stages' kernels, as in `kernel_emulation`."""

import math

import torch
from torch.nn import functional

from testkit.layers import speech
from tests.plugins.kernel_emulation import emulation, memory

HEAD_SIZE = 128


@emulation
def predictor_attention(k):
    (kv_heads, tokens), position = k.grid, k.position
    heads = memory(k.qkv, tokens, kv_heads * (k.GROUP + 2), HEAD_SIZE).float()
    queries, keys, values = heads.split([kv_heads * k.GROUP, kv_heads, kv_heads], dim=1)
    cos, sin = memory(k.cos_sin, k.POSITIONS, 2, HEAD_SIZE // 2)[position]

    def rotated(head, weight):
        low, high = functional.rms_norm(head, [HEAD_SIZE], memory(weight, HEAD_SIZE).float(), k.EPSILON).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    cache = memory(k.cache, tokens, kv_heads, k.POSITIONS, 2, HEAD_SIZE)
    cache[:, :, position] = torch.stack([rotated(keys, k.key_weight), values], dim=2)
    queries = rotated(queries, k.query_weight).view(tokens, kv_heads, k.GROUP, HEAD_SIZE)
    attended = functional.scaled_dot_product_attention(queries, *cache[:, :, : position + 1].float().unbind(3))
    memory(k.output, *attended.shape).copy_(attended)


@emulation
def sample_code(k):
    rows = k.grid[0]
    codes, _ = speech.sample_code(memory(k.logits, rows, k.VOCABULARY), memory(k.uniforms, rows), k.TOP_K, k.TOP_P)
    memory(k.codes, rows).copy_(codes)
    memory(k.output, rows, k.HIDDEN).copy_(memory(k.embeddings, k.VOCABULARY, k.HIDDEN)[codes])


@emulation
def snake_im2col(k):
    rows, channels, span = k.grid[1], 8 * k.channel_vectors, (k.taps - 1) * k.dilation + 1
    values = memory(k.input, rows, k.length, channels).float()
    if k.snake is not None:
        frequencies, amplitudes = memory(k.snake, channels, 2).T
        values = values + amplitudes * (math.pi * frequencies * values).sin() ** 2
    positions = memory(k.start_frames, rows, 1) * k.samples_per_frame + k.first_sample + torch.arange(k.length)
    columns = values.masked_fill(positions[:, :, None] < 0, 0).unfold(1, span, 1)[..., :: k.dilation].transpose(2, 3)
    memory(k.output, *columns.shape).copy_(columns)


def _experts(k, tokens):
    return memory(k.ids, tokens, k.TOP_K).long().clamp_min(0)


@emulation
def bf16_moe_up(k):
    tokens, size = k.grid[2], k.INTERMEDIATE
    hidden, ids = memory(k.hidden, tokens, k.HIDDEN).float(), _experts(k, tokens)
    routed = memory(k.routed, int(ids.max()) + 1, 2, size, k.HIDDEN)[ids]
    shared = memory(k.shared, 2, k.SHARED_SLICES, size, k.HIDDEN).transpose(0, 1).expand(tokens, -1, -1, -1, -1)
    gate, up = torch.einsum("tcpih,th->ptci", torch.cat([routed, shared], dim=1).float(), hidden)
    shared_weights = (hidden @ memory(k.shared_gate, k.HIDDEN, 1).float()).sigmoid().expand(-1, k.SHARED_SLICES)
    weights = torch.cat([memory(k.router_weights, tokens, k.TOP_K), shared_weights], dim=1)
    memory(k.activated, *gate.shape).copy_(weights[:, :, None] * functional.silu(gate) * up)


@emulation
def bf16_moe_down(k):
    tokens, size = k.grid[1], k.INTERMEDIATE
    ids, activated = _experts(k, tokens), memory(k.activated, tokens, k.TOP_K + k.SHARED_SLICES, size).float()
    routed = memory(k.routed, int(ids.max()) + 1, k.HIDDEN, size)[ids].float()
    shared = activated[:, k.TOP_K :].flatten(1) @ memory(k.shared, k.HIDDEN, k.SHARED_SLICES * size).float().T
    memory(k.output, tokens, k.HIDDEN).copy_(torch.einsum("tchi,tci->th", routed, activated[:, : k.TOP_K]) + shared)
