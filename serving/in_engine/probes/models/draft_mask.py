"""Whether a text draft's attention survives a batch in which its target sees an image."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import Finding, absent, present, probe

# Gemma-4's widest heads, which only FlashAttention 4 takes.
HEAD, PAGE = 512, 64


def _metadata(flash_attn: Any) -> Any:
    """Of one prompt that is all an image, as it is built from the target's config."""
    whole = torch.tensor([0, PAGE], dtype=torch.int32)
    batch = (PAGE, PAGE, whole, PAGE, whole[1:], whole[None, :1], torch.arange(PAGE))
    return flash_attn.FlashAttentionMetadata(*batch, mm_prefix_query_range_tensor=whole.expand(PAGE, 2))


@probe("draft-image-mask", "An image kills Gemma-4 with its MTP draft, on Hopper with an FP8 cache")
def draft_image_mask() -> Finding:
    from vllm.v1.attention.backends import flash_attn

    if not hasattr(flash_attn.FlashAttentionBackend, "_get_sm90_fa4_fp8_kv_block_size"):
        return absent("on Hopper, FlashAttention is given no such heads with an FP8 cache")
    from vllm.model_executor.layers.attention import Attention

    with (
        worker_context(engine_config(kv_cache_dtype="fp8")) as config,
        mock.patch.object(flash_attn, "get_flash_attn_version", return_value=4),
        mock.patch.object(flash_attn, "flash_attn_supports_kv_cache_dtype", return_value=True),
        mock.patch.object(flash_attn, "_make_mm_prefix_mask_mod"),
        mock.patch.object(flash_attn, "flash_attn_varlen_func") as kernel,
    ):
        layer = Attention(1, HEAD, 1.0, cache_config=config.cache_config, attn_backend=flash_attn.FlashAttentionBackend)
        queries, cache = torch.zeros(PAGE, 1, HEAD), torch.zeros(1, 1, PAGE, 2 * HEAD, dtype=torch.uint8)
        layer.impl.forward(layer, queries, None, None, cache, _metadata(flash_attn), output=torch.empty_like(queries))
    if kernel.call_args.kwargs["causal"]:
        return absent("a text model's layer stays causal")
    return present("a text model's layer asks for the kernel that is not causal, which refuses an FP8 cache")
