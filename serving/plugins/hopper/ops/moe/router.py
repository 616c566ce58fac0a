"""A top-k router with its gate's GEMM, in one launch, or in two for a large gate."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.linear.batched import MAX_COLUMNS, MAX_GEMV_TOKENS, BatchedLinear
from serving.plugins.hopper.ops.sizes import cdiv

MAX_TOKENS = 256
# In one launch, eight blocks read the whole gate.
_MAX_FUSED_WEIGHTS, _MAX_EXPERTS, _MAX_TOP_K = 2**19, 512, 32
_CLUSTER_TOKENS, _THREADS = 8, 512


@dataclass(frozen=True)
class RouterTopK:
    """Scores are a softmax of the logits, or with `sigmoid` each one's sigmoid. `scale` multiplies the weights."""

    experts: int
    hidden: int
    top_k: int
    renormalize: bool
    sigmoid: bool = False
    scale: float = 1.0

    @cached_property
    def _split_gate(self) -> BatchedLinear | None:
        """For a large gate, whose K splits are the batch."""
        large = self.experts * self.hidden > _MAX_FUSED_WEIGHTS
        return BatchedLinear(self.experts, MAX_COLUMNS, output_dtype=torch.float32) if large else None

    @property
    def is_supported(self) -> bool:
        gate = self._split_gate
        aligned = gate.is_supported and self.hidden % gate.columns == 0 if gate else self.hidden % 32 == 0
        return aligned and self.experts <= _MAX_EXPERTS and self.top_k <= _MAX_TOP_K

    @property
    def max_tokens(self) -> int:
        return MAX_GEMV_TOKENS if self._split_gate else MAX_TOKENS

    @cached_property
    def _select(self) -> Kernel:
        settings = defines(
            EXPERTS=self.experts,
            TOP_K=self.top_k,
            SIGMOID=int(self.sigmoid),
            RENORMALIZE=int(self.renormalize),
            SCALE=repr(self.scale),
        )
        if gate := self._split_gate:
            settings += defines(K_SPLITS=self.hidden // gate.columns)
            return Kernel("router_select", 32 * cdiv(self.experts, 32), settings)
        return Kernel("router_topk", _THREADS, settings + defines(HIDDEN=self.hidden))

    @property
    def kernels(self) -> list[Kernel]:
        return [self._select, self._split_gate.kernel] if self._split_gate else [self._select]

    def run(
        self,
        hidden: Tensor,
        gate: Tensor,
        is_padding: Tensor | None = None,
        expert_scales: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the routing weights, float32 [tokens, top_k], and the expert ids, int32 [tokens, top_k].

        hidden: BF16 [up to max_tokens, hidden]
        gate: BF16 [experts, hidden]
        is_padding: bool [at least tokens]. A padding token gets weight 0 and id -1
        expert_scales: BF16 [experts], which multiply the routing weights
        bias: float32 [experts], which is added to sigmoid scores for the selection only
        """
        tokens = hidden.shape[0]
        weights = hidden.new_empty(tokens, self.top_k, dtype=torch.float32)
        ids = hidden.new_empty(tokens, self.top_k, dtype=torch.int32)
        common = {
            "is_padding": is_padding,
            "bias": bias,
            "expert_scales": expert_scales,
            "weights": weights,
            "ids": ids,
        }
        if split := self._split_gate:
            parts = (-1, split.columns)
            partials = split.run(hidden.unflatten(1, parts), gate.unflatten(1, parts).transpose(0, 1))
            self._select.launch((tokens, 1), partials=partials, **common)
        else:
            grid = (_CLUSTER_TOKENS, cdiv(tokens, _CLUSTER_TOKENS))
            self._select.launch(grid, hidden=hidden, gate=gate, tokens=tokens, **common)
        return weights, ids
