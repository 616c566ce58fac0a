"""A decoder layer of Gemma-4, whose dense MLP and experts share their input."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from serving.plugins.hopper.step.norms import Norms
from serving.plugins.hopper.step.vllm_attention import FusedAttention, Step
from serving.plugins.hopper.step.vllm_parts import FusedNorm, Linear, require, require_bf16
from serving.plugins.hopper.step.vllm_routed import RoutedExperts
from serving.plugins.hopper.tiling import Activation

_MOST_TOKENS_SIDE_BY_SIDE = 256


@cache
def _side_stream() -> Any:
    """cuBLAS takes memory for each stream that it meets, which must not come from a graph's pool."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        square = torch.zeros(64, 64, dtype=torch.bfloat16, device=torch.cuda.current_device())
        functional.linear(square, square)
    return stream


def _experts_of(layer: Any) -> RoutedExperts:
    # 0.30.0 keeps the experts and their gains in a module of their own.
    moe = getattr(layer, "moe", None)
    runner, gains = (moe or layer).experts, (moe or layer.router).per_expert_scale
    require(type(runner.router).__name__ == "CustomRoutingRouter" and runner.router.eplb_state is None, "this routing")
    return RoutedExperts(runner, layer.router.proj, renormalize=True, gains=gains)


class GemmaLayer:
    """Its last launch also applies `following`, the next layer's first norm."""

    def __init__(self, layer: Any, following: Any, *, decodes: bool) -> None:
        require(layer.per_layer_input_gate is None, "embeddings for each layer")
        require(getattr(layer.mlp.act_fn, "approximate", None) == "tanh", "this activation")
        self._layer, self._first, self._experts = layer, FusedNorm(layer.input_layernorm), _experts_of(layer)
        self._attention = FusedAttention(layer.self_attn, decodes=decodes)
        self._up, self._down = Linear(layer.mlp.gate_up_proj, Activation.GELU_TANH), Linear(layer.mlp.down_proj)
        require(self._down.is_unquantized, "dense layers in this format")
        self._side = _side_stream()

        shape = (layer.hidden_size, layer.input_layernorm.variance_epsilon)
        self._middle, self._last = Norms(*shape, sandwich=True, outputs=3), Norms(*shape, branches=2, sandwich=True)
        middle = (layer.post_attention_layernorm, layer.pre_feedforward_layernorm, layer.pre_feedforward_layernorm_2)
        last = (
            layer.post_feedforward_layernorm_1,
            layer.post_feedforward_layernorm_2,
            layer.post_feedforward_layernorm,
        )
        self._middle_weights = (*(norm.weight for norm in middle), layer.router.scale)
        self._last_weights = tuple(norm.weight for norm in (*last, following))
        require_bf16(*self._middle_weights, *self._last_weights, layer.layer_scalar, layer.router.root_size)
        self.variants = [self._middle.variant, self._last.variant, *self._experts.variants]
        self.variants += [
            each for part in (self._first, self._attention, self._up, self._down) for each in part.variants
        ]

    def __call__(
        self, step: Step, positions: Tensor, hidden_states: Tensor, _residual: None, **_: Any
    ) -> tuple[Tensor, None]:
        if step.normalized is not None and step.normalized[0] is hidden_states:
            stream, hidden = step.normalized
        else:
            hidden, stream = self._first.add(hidden_states, None)
        attended = self._attention(step, positions, hidden)
        stream, for_mlp, for_experts, for_router = self._middle.apply(
            stream, (attended,), self._middle_weights, last_gain=self._layer.router.root_size
        )
        branches = self._feed_forward(for_mlp, for_experts, for_router)
        stream, hidden = self._last.apply(stream, branches, self._last_weights, self._layer.layer_scalar)
        step.normalized = (stream, hidden)
        return stream, None

    def _feed_forward(self, for_mlp: Tensor, for_experts: Tensor, for_router: Tensor) -> tuple[Tensor, Tensor]:
        """In a graph, where a second stream costs the host nothing, the MLP runs beside the router and experts."""
        if for_mlp.shape[0] > _MOST_TOKENS_SIDE_BY_SIDE or not torch.cuda.is_current_stream_capturing():
            return self._mlp(for_mlp), self._experts(for_experts, for_router)
        main, side = torch.cuda.current_stream(), self._side
        side.wait_stream(main)
        routed = self._experts(for_experts, for_router)
        with torch.cuda.stream(side):
            dense = self._mlp(for_mlp)
        main.wait_stream(side)
        return dense, routed

    def _mlp(self, hidden: Tensor) -> Tensor:
        return self._down(self._up(hidden))
