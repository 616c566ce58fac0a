"""The decoder layer of Gemma-4, which runs a dense MLP and an MoE block on the same residual."""

from typing import Any

from torch import Tensor

from serving.plugins.hopper.layers.attention import Attention, GqaAttention
from serving.plugins.hopper.layers.linear import ColumnLinear, RowLinear
from serving.plugins.hopper.layers.moe import Moe
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.overlap import SideStream
from serving.plugins.hopper.layers.router import SoftmaxRouter
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.models.base import ForwardState, FusedLayer, PrecomputedNorm
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.norm import AddRmsNorm


class Gemma4Layer(FusedLayer):
    def __init__(self, layer: Any, next_layer: Any, *, use_decode_kernel: bool) -> None:
        require(layer.per_layer_input_gate is None, "per-layer embeddings")
        require(getattr(layer.mlp.act_fn, "approximate", None) == "tanh", "this activation")
        runner, expert_scales = layer.experts, layer.router.per_expert_scale
        require(type(runner.router).__name__ == "CustomRoutingRouter", "this routing method")
        self._layer, self._input_norm = layer, RmsNorm(layer.input_layernorm)
        self._attention: Attention = GqaAttention(layer.self_attn, use_decode_kernel=use_decode_kernel)
        self._moe = Moe(runner, SoftmaxRouter(runner, layer.router.proj, renormalize=True, expert_scales=expert_scales))
        self._up = ColumnLinear(layer.mlp.gate_up_proj, Activation.GELU_TANH)
        self._down = RowLinear(layer.mlp.down_proj)
        require(self._down.is_unquantized, "dense layers in this format")
        self._side_stream = SideStream()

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
        self.kernels += self._attention.kernels + self._moe.kernels + self._up.kernels + self._down.kernels

    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **_: Any
    ) -> tuple[Tensor, None]:
        layer, precomputed = self._layer, state.next_norm
        if precomputed and precomputed.input is hidden_states and precomputed.module is layer.input_layernorm:
            hidden, residual = precomputed.output, hidden_states
        else:
            hidden, residual = self._input_norm.add_and_norm(hidden_states, None)
        attended = self._attention(positions, hidden, state.plans)
        residual, mlp_input, moe_input, gate_input = self._after_attention.run(
            residual, (attended,), self._after_attention_weights, last_output_scale=layer.router.root_size
        )
        branches = self._feed_forward(mlp_input, moe_input, gate_input)
        residual, hidden = self._after_ffn.run(residual, branches, self._after_ffn_weights, layer.layer_scalar)
        state.next_norm = PrecomputedNorm(self._next_norm, residual, hidden)
        return residual, None

    def _feed_forward(self, mlp_input: Tensor, moe_input: Tensor, gate_input: Tensor) -> tuple[Tensor, Tensor]:
        # Two all-reduces must not run at once on one communicator.
        if self._down.all_reduces or not self._side_stream.is_worthwhile(mlp_input.shape[0]):
            return self._mlp(mlp_input), self._moe(moe_input, gate_input)
        return self._side_stream.overlap(lambda: self._mlp(mlp_input), lambda: self._moe(moe_input, gate_input))

    def _mlp(self, hidden: Tensor) -> Tensor:
        return self._down(self._up(hidden))
