"""PyTorch versions of vLLM's compiled CPU kernels, for unquantized causal decoders.

Arguments follow vLLM's calls to `torch.ops._C`. What is not implemented raises, and is never approximated.
The KV cache is laid out as [block, kv head, position in block, head size].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def map_slots(query_starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    bounds = query_starts.tolist()
    for request in range(len(bounds) - 1):
        tokens = slice(bounds[request], bounds[request + 1])
        blocks = block_table[request][positions[tokens] // block_size]
        slots[tokens] = blocks.long() * block_size + positions[tokens] % block_size


def store_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object) -> None:
    block_size = key_cache.shape[2]
    tokens = torch.where(slots[: key.shape[0]] >= 0)[0]  # padding has a negative slot
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[tokens] // block_size, :, slots[tokens] % block_size] = new[tokens]


def _history(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """One request's cached tokens, as [1, kv head, token, head size]."""
    _, heads, block_size, head_size = cache.shape
    used = cache[blocks[: (length + block_size - 1) // block_size]]
    return used.permute(1, 0, 2, 3).reshape(1, heads, -1, head_size)[:, :, :length]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    _schedule: Tensor,
    sinks: Tensor | None,
    dynamic_causal: Tensor | None,
    *_: object,
) -> None:
    if not causal or softcap or any(extra is not None for extra in (alibi_slopes, sinks, dynamic_causal)):
        raise NotImplementedError("Patchbay's CPU platform has causal attention only: no ALiBi, soft cap or sinks.")
    bounds = query_starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        tokens = slice(bounds[request], bounds[request + 1])
        new = tokens.stop - tokens.start
        if not new:
            continue
        visible = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        if window > 0:
            visible = visible.triu(length - new - window + 1)
        attended = functional.scaled_dot_product_attention(
            query[tokens].permute(1, 0, 2).unsqueeze(0),
            _history(key_cache, block_table[request], length),
            _history(value_cache, block_table[request], length),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        )
        output[tokens] = attended.squeeze(0).permute(1, 0, 2)


def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin: Tensor,
    is_neox: bool,
    offset: int = 0,
    inverse: bool = False,
) -> None:
    if offset or inverse:
        raise NotImplementedError("Patchbay's CPU platform has no offset or inverse rotary embedding.")
    pairs = cos_sin.shape[-1] // 2
    angles = cos_sin[positions.reshape(-1)].unsqueeze(1)
    cos, sin = angles[..., :pairs], angles[..., pairs:]
    if is_neox:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    else:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.view(angles.shape[0], -1, head_size)
        x, y = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin


def _swiglu(gate_and_up: Tensor) -> Tensor:
    width = gate_and_up.shape[-1] // 2
    return functional.silu(gate_and_up[..., :width]) * gate_and_up[..., width:]


def mix_experts(
    output: Tensor,
    hidden: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    router_weights: Tensor,
    expert_ids: Tensor,
    already_weighted: bool,
    activation: str,
    _isa: str,
) -> None:
    if activation != "silu" or w13_bias is not None or w2_bias is not None:
        raise NotImplementedError("Patchbay's CPU platform has SiLU experts without bias only.")
    # Summed apart from `output`, which may be `hidden` itself.
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in set(expert_ids.flatten().tolist()):
        tokens, choices = torch.where(expert_ids == expert)
        result = (_swiglu(hidden[tokens] @ w13[expert].T) @ w2[expert].T).float()
        total[tokens] += result if already_weighted else result * router_weights[tokens, choices].unsqueeze(1)
    output.copy_(total)


KERNELS: dict[str, Callable[..., object]] = {
    "compute_slot_mapping_kernel_impl": map_slots,
    "cpu_attn_reshape_and_cache": store_kv,
    "cpu_attention_with_kv_cache": paged_attention,
    "rotary_embedding": rotate,
    "silu_and_mul": lambda output, gate_and_up: output.copy_(_swiglu(gate_and_up)),
    "cpu_fused_moe": mix_experts,
    # NUMA binding, work schedules and packed weights serve the compiled kernels alone.
    "init_cpu_memory_env": lambda *_: None,
    "get_scheduler_metadata": lambda *_: torch.empty(0),
    "prepack_moe_weight": lambda weight, packed, _isa: packed.copy_(weight),
}
