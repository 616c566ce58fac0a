"""From the joint projection to attention, in one launch: the heads' norms, their rotation and the cache write."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.runtime import Variant
from serving.plugins.hopper.step.cache import Cache, require_indices
from serving.plugins.hopper.tiling import defines

_THREADS = 256


@dataclass(frozen=True)
class Heads:
    """The halves of a head rotate together. `spatial` counts interleaved M-RoPE's frequencies for height and width."""

    size: int
    queries: int
    keys: int
    epsilon: float
    fp8: bool = False
    norm_values: bool = False
    spatial: tuple[int, int] = (0, 0)

    @cached_property
    def variant(self) -> Variant:
        shape = defines(HEAD=self.size, QUERIES=self.queries, KEYS=self.keys, THREADS=_THREADS, FP8=int(self.fp8))
        norms = defines(EPSILON=repr(self.epsilon), NORM_VALUES=int(self.norm_values))
        return Variant("heads", _THREADS, shape + norms + defines(HEIGHTS=self.spatial[0], WIDTHS=self.spatial[1]))

    def prepare(
        self,
        projected: Tensor,
        positions: Tensor,
        angles: Tensor,
        weights: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        query_scale: Tensor | None = None,
    ) -> Tensor:
        """The queries, in E4M3 if they have a scale. A row of `angles` is its cosines and then its sines."""
        require_indices(torch.int64, positions, slots)
        tokens, dtype = projected.shape[0], torch.bfloat16 if query_scale is None else torch.float8_e4m3fn
        queries = projected.new_empty(tokens, self.queries, self.size, dtype=dtype)
        self.variant.launch(
            (-(-projected.numel() // (16 * _THREADS)), 1),
            *(projected, positions, positions.stride(0) if positions.ndim == 2 else 0, angles, *weights),
            *(queries, query_scale, slots, slots.shape[0], *cache.operands(), tokens),
        )
        return queries
