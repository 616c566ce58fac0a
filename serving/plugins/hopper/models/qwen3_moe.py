"""The decoder layer of Qwen3-MoE, which Qwen3-Omni's thinker and talker also use."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.attention import Attention, GqaAttention
from serving.plugins.hopper.layers.moe import Moe
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.router import SoftmaxRouter
from serving.plugins.hopper.layers.shared_moe import SharedBf16Moe, has_shared_bf16_experts
from serving.plugins.hopper.models.base import ForwardState, FusedLayer


class Qwen3MoeLayer(FusedLayer):
    def __init__(self, layer: Any, next_layer: Any, *, use_decode_kernel: bool) -> None:
        self._input_norm, self._moe_norm = RmsNorm(layer.input_layernorm), RmsNorm(layer.post_attention_layernorm)
        self._attention: Attention = GqaAttention(layer.self_attn, use_decode_kernel=use_decode_kernel)
        self._moe: Moe | SharedBf16Moe
        if has_shared_bf16_experts(layer):
            self._moe = SharedBf16Moe(layer.mlp)
        else:
            self._moe = Moe(layer.mlp.experts, SoftmaxRouter.from_runner(layer.mlp.experts))
        self.kernels = self._input_norm.kernels + self._attention.kernels + self._moe_norm.kernels + self._moe.kernels

    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self._input_norm.add_and_norm(hidden_states, residual)
        hidden, residual = self._moe_norm.add_and_norm(self._attention(positions, hidden, state.plans), residual)
        return self._moe(hidden, hidden), residual
