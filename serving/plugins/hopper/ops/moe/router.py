"""A softmax router in one launch: the gate's GEMM, the top-k and the routing weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serving.plugins.hopper.jit.codegen import defines
from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.ops.sizes import cdiv

MAX_TOKENS = 256
# Eight blocks read the whole gate, so a larger one is left to cuBLAS.
_MAX_WEIGHTS, _MAX_EXPERTS, _MAX_TOP_K = 2**19, 512, 32
_CLUSTER_TOKENS, _THREADS = 8, 512


@dataclass(frozen=True)
class RouterTopK:
    experts: int
    hidden: int
    top_k: int
    renormalize: bool

    @property
    def is_supported(self) -> bool:
        small = self.experts * self.hidden <= _MAX_WEIGHTS and self.experts <= _MAX_EXPERTS
        return small and self.hidden % 32 == 0 and self.top_k <= _MAX_TOP_K

    @cached_property
    def kernel(self) -> Kernel:
        settings = defines(
            EXPERTS=self.experts, HIDDEN=self.hidden, TOP_K=self.top_k, RENORMALIZE=int(self.renormalize)
        )
        return Kernel("router_topk", _THREADS, settings)

    def run(
        self, hidden: Tensor, gate: Tensor, is_padding: Tensor | None = None, expert_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the routing weights, float32 [tokens, top_k], and the expert ids, int32 [tokens, top_k].

        hidden: BF16 [tokens, hidden]
        gate: BF16 [experts, hidden]
        is_padding: bool [at least tokens]. A padding token gets weight 0 and id -1
        expert_scales: BF16 [experts], which multiply the routing weights
        """
        tokens = hidden.shape[0]
        weights = hidden.new_empty(tokens, self.top_k, dtype=torch.float32)
        ids = hidden.new_empty(tokens, self.top_k, dtype=torch.int32)
        self.kernel.launch(
            (_CLUSTER_TOKENS, cdiv(tokens, _CLUSTER_TOKENS)),
            hidden=hidden,
            gate=gate,
            is_padding=is_padding,
            expert_scales=expert_scales,
            weights=weights,
            ids=ids,
            tokens=tokens,
        )
        return weights, ids
