"""Assertions in compiled attention and KV cache kernels that vLLM's backend selection does not check.

Each limit is identified by the text of its assertion, and applies only if the engine's compiled library contains that
text. A release that lifts a limit therefore lifts it here too.
"""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import nn

from serving.messages.dry_load import Problem

_CACHE = ("_C_stable_libtorch.abi3.so", "vLLM's cache kernel")
_FLASH_ATTENTION_3 = ("vllm_flash_attn/_vllm_fa3_C.abi3.so", "FlashAttention 3")


@dataclass(frozen=True)
class AttentionParams:
    """The kernel parameters of one attention layer. `latent` and `rotary` are MLA's kv_lora_rank and RoPE width."""

    cache_type: str
    head_size: int
    heads_with_sinks: int
    latent: int | None
    rotary: int | None
    sparse: bool
    flash_version: int | None
    major: int

    @property
    def packed(self) -> bool:
        return self.latent is not None and self.cache_type == "fp8_ds_mla"


@dataclass(frozen=True)
class KernelLimit:
    """One assertion. `detail` is a format string over the layer's fields that says why it fails."""

    library: tuple[str, str]
    assertion: str
    violated_by: Callable[[AttentionParams], bool]
    detail: str


LIMITS = (
    KernelLimit(
        _CACHE,
        "pe_dim must be 64 or 0 for fp8_ds_mla",
        lambda a: a.packed and a.rotary not in (0, 64),
        "this model's qk_rope_head_dim is {rotary}",
    ),
    KernelLimit(
        _CACHE,
        "kv_lora_rank must be 512 for fp8_ds_mla",
        lambda a: a.packed and a.latent != 512,
        "this model's is {latent}",
    ),
    KernelLimit(
        _CACHE,
        "nvfp4_ds_mla KV cache requires SM100",
        lambda a: a.cache_type == "nvfp4_ds_mla" and a.major != 10,
        "this GPU is SM{major}0",
    ),
    KernelLimit(
        _CACHE,
        "gather_and_maybe_dequant_cache only support the head_dim to 320 or 512 or 576",
        lambda a: a.latent is not None and not a.sparse and a.head_size not in (320, 512, 576),
        "this model's kv_lora_rank + qk_rope_head_dim is {head_size}. Chunked prefill calls that kernel",
    ),
    KernelLimit(
        _CACHE,
        "head_size must be divisible by 16 for NVFP4 KV cache",
        lambda a: a.latent is None and a.cache_type == "nvfp4" and a.head_size % 16 != 0,
        "this model's is {head_size}",
    ),
    KernelLimit(
        _FLASH_ATTENTION_3,
        "head_size should be a multiple of",
        lambda a: (
            a.latent is None and a.flash_version == 3 and a.cache_type.startswith("fp8") and a.head_size % 16 != 0
        ),
        "with an FP8 cache that is 16, where this model's is {head_size}",
    ),
    KernelLimit(
        _FLASH_ATTENTION_3,
        "We only support query heads <= 64 with S aux",
        lambda a: a.flash_version == 3 and a.heads_with_sinks > 64,
        "this model has {heads_with_sinks} heads with sinks on each GPU",
    ),
)


def violated_limits(models: list[nn.Module]) -> Iterator[Problem]:
    layers: dict[AttentionParams, str] = {}
    for name, module in (named for model in models for named in model.named_modules()):
        if hasattr(module, "attn_backend") and hasattr(getattr(module, "impl", None), "kv_cache_dtype"):
            layers.setdefault(_attention(module.impl), name)
    for limit in LIMITS:
        attention = next(filter(limit.violated_by, layers), None)
        if attention and is_compiled_in(limit):
            file, kernel = limit.library
            message = f'In {layers[attention]}, {kernel} asserts "{limit.assertion}", and {limit.detail}.'
            yield Problem(kind="kernel", message=message.format(**vars(attention)), raised_at=f"vllm/{file}")


def is_compiled_in(limit: KernelLimit) -> bool:
    with (
        Path(vllm.__file__).parent.joinpath(limit.library[0]).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library,
    ):
        return library.find(limit.assertion.encode()) >= 0


def _attention(impl: Any) -> AttentionParams:
    return AttentionParams(
        cache_type=impl.kv_cache_dtype,
        head_size=getattr(impl, "head_size", 0),
        heads_with_sinks=impl.num_heads if getattr(impl, "sinks", None) is not None else 0,
        latent=getattr(impl, "kv_lora_rank", None),
        rotary=getattr(impl, "qk_rope_head_dim", None),
        sparse=getattr(impl, "is_sparse", False) or "Sparse" in type(impl).__name__,
        flash_version=getattr(impl, "vllm_flash_attn_version", None),
        major=torch.cuda.get_device_capability()[0],
    )
