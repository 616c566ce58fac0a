"""A decoder layer with an RMSNorm before its attention block and before its feed-forward block."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

from serving.plugins.hopper.jit.launch import Kernel
from serving.plugins.hopper.layers.attention import GqaAttention
from serving.plugins.hopper.layers.norm import AllReduceNorm, RmsNorm
from serving.plugins.hopper.models.base import ForwardState, FusedLayer, PrecomputedNorm


class PreNormLayer(FusedLayer):
    """On several ranks it also computes the next layer's input norm, which vLLM fuses with the all-reduce before it."""

    def __init__(
        self, layer: Any, next_layer: Any, config: Any, attention: GqaAttention, ffn_kernels: list[Kernel]
    ) -> None:
        self._input_norm, self._attention = RmsNorm(layer.input_layernorm), attention
        self._ffn_norm = AllReduceNorm(layer.post_attention_layernorm, config)
        is_sharded = config.parallel_config.tensor_parallel_size > 1
        self._next_norm = AllReduceNorm(next_layer.input_layernorm, config) if is_sharded and next_layer else None
        self.kernels = self._input_norm.kernels + attention.kernels + self._ffn_norm.kernels + ffn_kernels

    @abstractmethod
    def _feed_forward(self, hidden: Tensor) -> Tensor:
        """Returns a partial sum."""

    def __call__(
        self, state: ForwardState, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        hidden, residual = state.input_norm(self._input_norm, hidden_states, residual)
        hidden, residual = self._ffn_norm.reduce_add_and_norm(self._attention(positions, hidden, state.plans), residual)
        update = self._feed_forward(hidden)
        if self._next_norm is None:
            return tensor_model_parallel_all_reduce(update), residual
        hidden, residual = self._next_norm.reduce_add_and_norm(update, residual)
        state.next_norm = PrecomputedNorm(self._next_norm.module, residual, hidden)
        return residual, None
