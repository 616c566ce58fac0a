"""A layer's router and experts, called directly: on one GPU, vLLM's runner between them only costs the host time."""

from typing import Any

import torch
from torch import Tensor

from serving.plugins.hopper.router import MOST_TOKENS, Router
from serving.plugins.hopper.step.vllm_parts import require, require_bf16
from serving.plugins.hopper.vllm_router import padding_marks


class RoutedExperts:
    """For a softmax over a BF16 `gate`. `gains` multiply the experts' weights, as in the runner's router."""

    def __init__(self, runner: Any, gate: Any, *, renormalize: bool, gains: Tensor | None = None) -> None:
        self._runner, self._gate, self._gains = runner, gate, gains
        require_bf16(gate.weight, *([] if gains is None else [gains]))
        self._router = Router(gate.weight.shape[0], gate.weight.shape[1], runner.router.top_k, renormalize)
        require(self._router.is_covered, "a router this large")
        self.variants = [self._router.variant]

    def __call__(self, hidden: Tensor, for_router: Tensor) -> Tensor:
        routing, layer, tokens = self._runner.router, self._runner.routed_experts, hidden.shape[0]
        # vLLM sets `capture_fn` later, when it is asked to return the routed experts.
        if tokens > MOST_TOKENS or routing.capture_fn is not None:
            weights, ids = routing.select_experts(hidden, self._gate(for_router)[0])
        else:
            weights, ids = self._router.choose(for_router, self._gate.weight, padding_marks(tokens), self._gains)
        output = torch.empty_like(hidden)
        layer.quant_method.moe_kernel.fused_experts.paths_of(layer).run(hidden, ids, weights, output)
        return output
