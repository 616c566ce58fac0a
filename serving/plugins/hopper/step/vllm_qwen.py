"""A decoder layer of Qwen3-MoE, which is also Qwen3-Omni's thinker."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.step.vllm_attention import FusedAttention, Step
from serving.plugins.hopper.step.vllm_parts import FusedNorm, require
from serving.plugins.hopper.step.vllm_routed import RoutedExperts
from serving.plugins.hopper.vllm_router import is_plain


class QwenLayer:
    def __init__(self, layer: Any, _following: Any, *, decodes: bool) -> None:
        self._first, self._second = FusedNorm(layer.input_layernorm), FusedNorm(layer.post_attention_layernorm)
        self._attention, runner = FusedAttention(layer.self_attn, decodes=decodes), layer.mlp.experts
        require(is_plain(runner), "this routing")
        self._experts = RoutedExperts(runner, runner.gate, renormalize=runner.router.renormalize)
        self.variants = [
            each for part in (self._first, self._second, self._attention, self._experts) for each in part.variants
        ]

    def __call__(
        self, step: Step, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self._first.add(hidden_states, residual)
        hidden, residual = self._second.add(self._attention(step, positions, hidden), residual)
        return self._experts(hidden, hidden), residual
