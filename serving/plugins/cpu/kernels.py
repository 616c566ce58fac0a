"""PyTorch versions of vLLM's compiled CPU kernels, for unquantized causal decoders.

Arguments follow vLLM's calls to `torch.ops._C`. Unsupported options raise, and are never approximated.
The KV cache is laid out as [block, kv head, position in block, head size].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def compute_slot_mapping(
    query_start_loc: Tensor, positions: Tensor, block_table: Tensor, slot_mapping: Tensor, block_size: int
) -> None:
    bounds = query_start_loc.tolist()
    for request in range(len(bounds) - 1):
        tokens = slice(bounds[request], bounds[request + 1])
        blocks = block_table[request][positions[tokens] // block_size]
        slot_mapping[tokens] = blocks.long() * block_size + positions[tokens] % block_size


def triton_slot_mapping(
    _num_tokens: int,
    _max_num_tokens: int,
    query_start_loc: Tensor,
    positions: Tensor,
    block_table: Tensor,
    _block_table_stride: int,
    slot_mapping: Tensor,
    block_size: int,
    context_parallel_size: int,
    *_: object,
) -> None:
    """The same, with the arguments of the V1 runner's Triton kernel."""
    if context_parallel_size != 1:
        raise NotImplementedError("Patchbay's CPU platform has no context parallelism.")
    compute_slot_mapping(query_start_loc, positions, block_table, slot_mapping, block_size)


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, *_: object
) -> None:
    block_size = key_cache.shape[2]
    tokens = torch.where(slot_mapping[: key.shape[0]] >= 0)[0]  # padding has a negative slot
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slot_mapping[tokens] // block_size, :, slot_mapping[tokens] % block_size] = new[tokens]


def _gather_kv(cache: Tensor, blocks: Tensor, seq_len: int) -> Tensor:
    """Return one request's cached keys or values, as [1, kv head, token, head size]."""
    _, heads, block_size, head_size = cache.shape
    used = cache.index_select(0, blocks[: (seq_len + block_size - 1) // block_size])
    return used.permute(1, 0, 2, 3).reshape(1, heads, -1, head_size)[:, :, :seq_len]


def _attention_mask(new: int, seq_len: int, window: int) -> Tensor | None:
    """Return None for one new token or a whole prompt within the window, which PyTorch handles faster with no mask."""
    if new in (1, seq_len) and not 0 < window < seq_len:
        return None
    mask = torch.ones(new, seq_len, dtype=torch.bool).tril(seq_len - new)
    return mask.triu(seq_len - new - window + 1) if window > 0 else mask


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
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
    bounds = query_start_loc.tolist()
    for request, seq_len in enumerate(seq_lens.tolist()):
        tokens = slice(bounds[request], bounds[request + 1])
        new = tokens.stop - tokens.start
        if not new:
            continue
        mask = _attention_mask(new, seq_len, window)
        attended = functional.scaled_dot_product_attention(
            query[tokens].permute(1, 0, 2).unsqueeze(0),
            _gather_kv(key_cache, block_table[request], seq_len),
            _gather_kv(value_cache, block_table[request], seq_len),
            attn_mask=mask,
            is_causal=mask is None and new > 1,
            scale=scale,
            enable_gqa=True,
        )
        output[tokens] = attended.squeeze(0).permute(1, 0, 2)


def rotary_embedding(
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
        raise NotImplementedError("Patchbay's CPU platform has no offset or inverse RoPE.")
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


def fused_moe(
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
    # Accumulated separately, because `output` may alias `hidden`.
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in set(expert_ids.flatten().tolist()):
        tokens, choices = torch.where(expert_ids == expert)
        result = (_swiglu(hidden[tokens] @ w13[expert].T) @ w2[expert].T).float()
        total[tokens] += result if already_weighted else result * router_weights[tokens, choices].unsqueeze(1)
    output.copy_(total)


KERNELS: dict[str, Callable[..., object]] = {
    "compute_slot_mapping_kernel_impl": compute_slot_mapping,
    "cpu_attn_reshape_and_cache": reshape_and_cache,
    "cpu_attention_with_kv_cache": paged_attention,
    "rotary_embedding": rotary_embedding,
    "silu_and_mul": lambda output, gate_and_up: output.copy_(_swiglu(gate_and_up)),
    "cpu_fused_moe": fused_moe,
    # NUMA binding, work schedules and packed weights are only needed by the compiled kernels.
    "init_cpu_memory_env": lambda *_: None,
    "get_scheduler_metadata": lambda *_: torch.empty(0),
    "prepack_moe_weight": lambda weight, packed, _isa: packed.copy_(weight),
}
