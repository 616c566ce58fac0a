"""The decoder layer of Qwen3-MoE, which Qwen3-Omni's thinker and talker also use."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.attention import GqaAttention, QkTransform
from serving.plugins.hopper.layers.moe import Moe, require_hopper_experts
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.shared_moe import SharedBf16Moe, has_shared_bf16_experts
from serving.plugins.hopper.models.pre_norm import PreNormLayer


class Qwen3MoeLayer(PreNormLayer):
    def __init__(self, layer: Any, next_layer: Any, config: Any) -> None:
        self._moe: Moe | SharedBf16Moe
        if has_shared_bf16_experts(layer):
            self._moe = SharedBf16Moe(layer.mlp)
        else:
            require_hopper_experts(layer)
            self._moe = Moe(layer.mlp.experts, Router.softmax(layer.mlp.experts))
        block = layer.self_attn
        attention = GqaAttention(block, QkTransform(block.q_norm, block.k_norm), config)
        super().__init__(layer, next_layer, config, attention, self._moe.kernels)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return self._moe(hidden)
