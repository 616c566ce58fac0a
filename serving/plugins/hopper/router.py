"""A softmax router in one launch: the gate's product, the choice of experts and their weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.runtime import Variant
from serving.plugins.hopper.tiling import defines

MOST_TOKENS = 256
# Eight blocks read the whole gate, so a larger one is left to cuBLAS.
_MOST_WEIGHTS, _MOST_EXPERTS, _MOST_CHOICES = 2**19, 512, 32
_CLUSTER_TOKENS, _THREADS = 8, 512


@dataclass(frozen=True)
class Router:
    experts: int
    hidden: int
    top_k: int
    renormalize: bool

    @property
    def is_covered(self) -> bool:
        small = self.experts * self.hidden <= _MOST_WEIGHTS and self.experts <= _MOST_EXPERTS
        return small and self.hidden % 32 == 0 and self.top_k <= _MOST_CHOICES

    @cached_property
    def variant(self) -> Variant:
        settings = defines(
            EXPERTS=self.experts, HIDDEN=self.hidden, TOP_K=self.top_k, RENORMALIZE=int(self.renormalize)
        )
        return Variant("choose", _THREADS, settings)

    def choose(
        self, hidden: Tensor, gate: Tensor, is_padding: Tensor | None = None, gains: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights and ids, from contiguous BF16. Padding gets the id -1, and an expert's gain multiplies its weight."""
        shape = (len(hidden), self.top_k)
        weights, ids = hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int32)
        grid = (_CLUSTER_TOKENS, -(-len(hidden) // _CLUSTER_TOKENS))
        self.variant.launch(grid, hidden, gate, is_padding, gains, weights, ids, len(hidden))
        return weights, ids
