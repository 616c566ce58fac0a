"""The decoder layer of Gemma-4, which runs a dense MLP and an MoE block on the same residual."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

from serving.plugins.hopper.layers.attention import GqaAttention, QkTransform
from serving.plugins.hopper.layers.linear import Mlp
from serving.plugins.hopper.layers.moe import Moe, require_hopper_experts
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.overlap import SideStream
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.models.base import ForwardState, FusedLayer, PrecomputedNorm
from serving.plugins.hopper.ops.norm import AddRmsNorm


class Gemma4Layer(FusedLayer):
    def __init__(self, layer: Any, next_layer: Any, config: Any) -> None:
        require_hopper_experts(layer)
        require(layer.per_layer_input_gate is None, "per-layer embeddings")
        runner, expert_scales = layer.experts, layer.router.per_expert_scale
        require(type(runner.router).__name__ == "CustomRoutingRouter", "this routing method")
        self._layer, self._input_norm = layer, RmsNorm(layer.input_layernorm)
        block = layer.self_attn
        self._attention = GqaAttention(block, QkTransform(block.q_norm, block.k_norm, norm_values=True), config)
        self._moe = Moe(runner, Router(runner, layer.router.proj, renormalize=True, expert_scales=expert_scales))
        self._mlp, self._side_stream = Mlp(layer.mlp), SideStream()

        shape = (layer.hidden_size, layer.input_layernorm.variance_epsilon)
        self._after_attention = AddRmsNorm(*shape, sandwich=True, outputs=3)
        self._after_attention_weights = (
            layer.post_attention_layernorm.weight,
            layer.pre_feedforward_layernorm.weight,
            layer.pre_feedforward_layernorm_2.weight,
            layer.router.scale,
        )
        # The last kernel also computes the next layer's input norm. After the last layer, nothing reads that output.
        self._next_norm = getattr(next_layer, "input_layernorm", layer.input_layernorm)
        self._after_ffn = AddRmsNorm(*shape, branches=2, sandwich=True)
        self._after_ffn_weights = (
            layer.post_feedforward_layernorm_1.weight,
            layer.post_feedforward_layernorm_2.weight,
            layer.post_feedforward_layernorm.weight,
            self._next_norm.weight,
        )
        require_bf16(*self._after_attention_weights, *self._after_ffn_weights)
        require_bf16(layer.layer_scalar, layer.router.root_size)
        self.kernels = [self._after_attention.kernel, self._after_ffn.kernel, *self._input_norm.kernels]
        self.kernels += self._attention.kernels + self._moe.kernels + self._mlp.kernels

    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **_: Any
    ) -> tuple[Tensor, None]:
        layer = self._layer
        hidden, residual = state.input_norm(self._input_norm, hidden_states, None)
        attended = all_reduce(self._attention(positions, hidden, state.plans))
        residual, mlp_input, moe_input, gate_input = self._after_attention.run(
            residual, (attended,), self._after_attention_weights, last_output_scale=layer.router.root_size
        )
        partial_sums = self._side_stream.overlap(
            len(residual), lambda: self._mlp(mlp_input), lambda: self._moe(moe_input, gate_input)
        )
        branches = [all_reduce(each) for each in partial_sums]
        residual, hidden = self._after_ffn.run(residual, branches, self._after_ffn_weights, layer.layer_scalar)
        state.next_norm = PrecomputedNorm(self._next_norm, residual, hidden)
        return residual, None
