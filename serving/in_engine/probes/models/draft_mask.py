"""Attention in a text-only draft model, when its target's batch contains an image."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import ProbeFinding, absent, present, probe

# Gemma-4's largest head size, which only FlashAttention 4 supports.
HEAD_SIZE, BLOCK_SIZE = 512, 64


def _metadata(flash_attn: Any) -> Any:
    """Return the attention metadata that the target's config gives a prompt of only image tokens."""
    bounds = torch.tensor([0, BLOCK_SIZE], dtype=torch.int32)
    batch = (BLOCK_SIZE, BLOCK_SIZE, bounds, BLOCK_SIZE, bounds[1:], bounds[None, :1], torch.arange(BLOCK_SIZE))
    return flash_attn.FlashAttentionMetadata(*batch, mm_prefix_query_range_tensor=bounds.expand(BLOCK_SIZE, 2))


@probe("draft-image-mask", "An image crashes Gemma-4 with MTP, on Hopper with an FP8 KV cache")
def draft_image_mask() -> ProbeFinding:
    from vllm.v1.attention.backends import flash_attn

    if not hasattr(flash_attn.FlashAttentionBackend, "_get_sm90_fa4_fp8_kv_block_size"):
        return absent("on Hopper, FlashAttention is not used for this head size with an FP8 KV cache")
    from vllm.model_executor.layers.attention import Attention

    with (
        worker_context(engine_config(kv_cache_dtype="fp8")) as config,
        mock.patch.object(flash_attn, "get_flash_attn_version", return_value=4),
        mock.patch.object(flash_attn, "flash_attn_supports_kv_cache_dtype", return_value=True),
        mock.patch.object(flash_attn, "_make_mm_prefix_mask_mod"),
        mock.patch.object(flash_attn, "flash_attn_varlen_func") as kernel,
    ):
        layer = Attention(
            1, HEAD_SIZE, 1.0, cache_config=config.cache_config, attn_backend=flash_attn.FlashAttentionBackend
        )
        queries, cache = (
            torch.zeros(BLOCK_SIZE, 1, HEAD_SIZE),
            torch.zeros(1, 1, BLOCK_SIZE, 2 * HEAD_SIZE, dtype=torch.uint8),
        )
        layer.impl.forward(layer, queries, None, None, cache, _metadata(flash_attn), output=torch.empty_like(queries))
    if kernel.call_args.kwargs["causal"]:
        return absent("a text model's layer stays causal")
    return present("a text model's layer calls the non-causal kernel, which rejects an FP8 KV cache")
