"""The decoder layer of Gemma-4's MTP draft model: a dense layer that attends to the target model's KV cache."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

from serving.plugins.hopper.layers.attention import GqaAttention, QkTransform
from serving.plugins.hopper.layers.linear import Mlp
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.support import require_bf16
from serving.plugins.hopper.models.base import ForwardState, FusedLayer, PrecomputedNorm
from serving.plugins.hopper.ops.norm import AddRmsNorm


class Gemma4MtpLayer(FusedLayer):
    def __init__(self, layer: Any, next_layer: Any, config: Any) -> None:
        self._layer, self._input_norm, self._mlp = layer, RmsNorm(layer.input_layernorm), Mlp(layer.mlp)
        self._attention = GqaAttention(layer.self_attn, QkTransform(layer.self_attn.q_norm, shares_kv=True), config)
        self._add = AddRmsNorm(layer.hidden_size, layer.input_layernorm.variance_epsilon, sandwich=True)
        self._next_norm = getattr(next_layer, "input_layernorm", layer.input_layernorm)
        self._after_attention = layer.post_attention_layernorm.weight, layer.pre_feedforward_layernorm.weight
        self._after_mlp = layer.post_feedforward_layernorm.weight, self._next_norm.weight
        require_bf16(*self._after_attention, *self._after_mlp, layer.layer_scalar)
        self.kernels = [self._add.kernel, *self._input_norm.kernels, *self._attention.kernels, *self._mlp.kernels]

    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, None]:
        hidden, residual = state.input_norm(self._input_norm, hidden_states, None)
        attended = all_reduce(self._attention(positions, hidden, state.plans))
        residual, hidden = self._add.run(residual, (attended,), self._after_attention)
        update = all_reduce(self._mlp(hidden))
        residual, hidden = self._add.run(residual, (update,), self._after_mlp, self._layer.layer_scalar)
        state.next_norm = PrecomputedNorm(self._next_norm, residual, hidden)
        return residual, None
