"""The decoder layer of Llama 4. Chunked attention needs no code here, since vLLM's metadata holds only the chunk."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.attention import GqaAttention, QkTransform
from serving.plugins.hopper.layers.linear import Mlp
from serving.plugins.hopper.layers.moe import Moe
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.shared_expert import SharedExpert
from serving.plugins.hopper.layers.support import require
from serving.plugins.hopper.models.pre_norm import PreNormLayer
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNorm


class Llama4Layer(PreNormLayer):
    def __init__(self, layer: Any, next_layer: Any, config: Any) -> None:
        block, ffn = layer.self_attn, layer.feed_forward
        require(float(block.floor_scale).is_integer(), "this temperature tuning")
        transform = QkTransform(
            block.qk_norm,
            norm=QkNorm.NONE if block.qk_norm is None else QkNorm.WEIGHTLESS,
            temperature=float(block.attn_scale) if block.attn_temperature_tuning else 0.0,
            temperature_interval=int(block.floor_scale),
        )
        # Every second layer of Maverick is dense.
        self._ffn = _moe(ffn) if hasattr(ffn, "experts") else Mlp(ffn)
        super().__init__(layer, next_layer, config, GqaAttention(block, transform, config), self._ffn.kernels)

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return self._ffn(hidden)


def _moe(block: Any) -> Moe:
    runner = block.experts
    require(type(runner.router).__name__ == "CustomRoutingRouter", "this routing method")
    router = Router(runner, block.router, renormalize=False, sigmoid=True)
    return Moe(runner, router, SharedExpert(block.shared_expert))
