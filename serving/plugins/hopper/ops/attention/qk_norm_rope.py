"""Fused QK-norm, RoPE and KV cache write, applied to the QKV projection's output."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.attention.kv_cache import KvCache, require_dense_rows
from serving.plugins.hopper.ops.sizes import cdiv

_THREADS, _VALUES_PER_THREAD = 256, 16


class QkNorm(Enum):
    """A weighted norm comes before RoPE, and a weightless one after it."""

    NONE = auto()
    WEIGHTED = auto()
    WEIGHTLESS = auto()


@dataclass(frozen=True)
class QkNormRope:
    """RoPE is NeoX-style, over the whole head. `norm_values` also normalizes V, without a weight.

    `mrope_sections` is the number of interleaved M-RoPE frequencies for height and for width.
    Temperature tuning multiplies a query by 1 + temperature * ln(1 + (position + 1) // temperature_interval).
    A layer that reads another's KV cache has no KV heads.
    """

    head_size: int
    num_heads: int
    num_kv_heads: int
    epsilon: float
    fp8: bool = False
    norm_values: bool = False
    mrope_sections: tuple[int, int] = (0, 0)
    norm: QkNorm = QkNorm.WEIGHTED
    rope: bool = True
    temperature: float = 0.0
    temperature_interval: int = 1

    @cached_property
    def kernel(self) -> Kernel:
        settings = defines(
            HEAD_SIZE=self.head_size,
            Q_HEADS=self.num_heads,
            KV_HEADS=self.num_kv_heads,
            THREADS=_THREADS,
            FP8=int(self.fp8),
            EPSILON=repr(self.epsilon),
            WEIGHTED_NORM=int(self.norm is QkNorm.WEIGHTED),
            WEIGHTLESS_NORM=int(self.norm is QkNorm.WEIGHTLESS),
            ROPE=int(self.rope),
            TEMPERATURE=repr(self.temperature),
            TEMPERATURE_INTERVAL=self.temperature_interval,
            NORM_VALUES=int(self.norm_values),
            MROPE_H=self.mrope_sections[0],
            MROPE_W=self.mrope_sections[1],
        )
        return Kernel("qk_norm_rope_cache", _THREADS, settings)

    def run(
        self,
        qkv: Tensor,
        positions: Tensor,
        cos_sin: Tensor | None,
        weights: tuple[Tensor | None, Tensor | None],
        cache: KvCache,
        slots: Tensor | None,
        query_scale: Tensor | None = None,
    ) -> Tensor:
        """Writes K and V to the cache, and returns the queries: [tokens, num_heads, head_size].

        qkv: BF16 [tokens, (num_heads + 2 * num_kv_heads) * head_size]
        positions: int64 [tokens], or [3, tokens] for M-RoPE
        cos_sin: BF16 [max_position, head_size], the cosines and then the sines. None without RoPE
        weights: the query norm's and the key norm's, BF16 [head_size]. None for a norm that has none
        slots: int64 [up to tokens], where -1 is padding. None without KV heads
        query_scale: float32 scalar. With it the queries are E4M3, and otherwise BF16
        """
        require_dense_rows(positions, *([] if slots is None else [slots]))
        tokens, dtype = qkv.shape[0], torch.bfloat16 if query_scale is None else torch.float8_e4m3fn
        queries = qkv.new_empty(tokens, self.num_heads, self.head_size, dtype=dtype)
        self.kernel.launch(
            (cdiv(qkv.numel(), _VALUES_PER_THREAD * _THREADS), 1),
            qkv=qkv,
            positions=positions,
            axis_stride=positions.stride(0) if positions.ndim == 2 else 0,
            cos_sin=cos_sin,
            query_weight=weights[0],
            key_weight=weights[1],
            queries=queries,
            query_scale=query_scale,
            slots=slots,
            slot_count=0 if slots is None else slots.shape[0],
            tokens=tokens,
            **cache.arguments(),
        )
        return queries
