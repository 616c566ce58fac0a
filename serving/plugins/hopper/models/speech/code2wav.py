"""Code2wav for streams. Each has a slot with its KV cache, so its chunks add up to the audio of one whole decoding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.models.speech.vocoder import Vocoder
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear
from serving.plugins.hopper.ops.norm import AddRmsNorm
from serving.plugins.hopper.ops.speech import im2col

# cuDNN's attention would build a plan for each shape at every start.
_ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _LayerWeights(NamedTuple):
    """The layer scales are folded into the two projections before them."""

    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    next_norm: Tensor

    @classmethod
    def of(cls, layer: Any, next_norm: Any) -> "_LayerWeights":
        block, mlp = layer.self_attn, layer.mlp
        return cls(
            qkv=torch.cat([block.q_proj.weight, block.k_proj.weight, block.v_proj.weight]),
            out=block.o_proj.weight * layer.self_attn_layer_scale.scale[:, None],
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            down=mlp.down_proj.weight * layer.mlp_layer_scale.scale[:, None],
            next_norm=next_norm.weight,
        )


class Code2Wav:
    """A slot holds its last frames in rings that are indexed by position, so it needs no reset for a new stream."""

    def __init__(self, module: Any, slots: int, max_frames: int) -> None:
        """Raises `UnsupportedLayerError` for a module that it cannot reproduce."""
        config, transformer, self._module = module.config, module.pre_transformer, module
        require_bf16(*module.parameters())
        require(not config.attention_bias and config.hidden_act == "silu", "a bias, or this activation")
        require(config.num_key_value_heads == config.num_attention_heads, "GQA")
        require(transformer.rotary_emb.rope_type == "default", "this RoPE variant")
        require(set(config.layer_types) == {"sliding_attention"}, "attention without a window")
        hidden, self._heads, self._window = config.hidden_size, config.num_attention_heads, config.sliding_window
        self._gate_up = Bf16Linear(2 * config.intermediate_size, hidden, Activation.SILU)
        require(self._gate_up.is_supported, "dense layers of this shape")
        self._norm = AddRmsNorm(hidden, config.rms_norm_eps, branches=0)
        self._add_and_norm = AddRmsNorm(hidden, config.rms_norm_eps)
        self.vocoder, self.groups = Vocoder(module), config.num_quantizers

        self._first_norm, *norms = *(layer.input_layernorm for layer in transformer.layers), transformer.norm
        self._layers = [_LayerWeights.of(*pair) for pair in zip(transformer.layers, norms, strict=True)]
        self._frequencies = transformer.rotary_emb.inv_freq.float()
        self._ring = max(self._window - 1, self.vocoder.context) + max_frames
        zeros, head_size = self._first_norm.weight.new_zeros, 2 * len(self._frequencies)
        self._kv_cache = zeros(len(self._layers), slots * self._ring, 2, self._heads, head_size)
        self._outputs = zeros(slots * self._ring, hidden)
        self.device = self._outputs.device
        load_kernels({self._norm.kernel, self._add_and_norm.kernel, im2col.KERNEL, *self._gate_up.kernels})

    def __call__(self, codes: Tensor, slots: Tensor, start_frames: Tensor) -> Tensor:
        """Returns the vocoder's audio. Frames of padding at a row's end do not affect the audio before them.

        codes: int64 [rows, groups, at most max_frames]
        slots, start_frames: int32 [rows]. A row's slot must hold the frames before its start
        """
        rows, _, frames = codes.shape

        def positions(earlier: int) -> Tensor:
            return start_frames[:, None] + torch.arange(-earlier, frames, device=self.device)

        def ring_indices(of: Tensor) -> Tensor:
            return slots[:, None] * self._ring + of % self._ring

        new, attended = positions(0), positions(self._window - 1)
        written, read = ring_indices(new), ring_indices(attended)
        distances = new[:, None, :, None] - attended[:, None, None, :]
        visible = (distances >= 0) & (distances < self._window) & (attended[:, None, None, :] >= 0)
        angles = new[:, :, None, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

        embedded = self._module.code_embedding(codes + self._module.code_offset).mean(1).flatten(0, 1)
        residual, hidden = self._norm.run(embedded.contiguous(), (), (self._first_norm.weight,))
        for layer, cache in zip(self._layers, self._kv_cache, strict=True):
            qkv = functional.linear(hidden, layer.qkv).view(rows, frames, 3, self._heads, -1)
            qk = qkv[:, :, :2]
            torch.addcmul(qk * cos, qk.roll(len(self._frequencies), -1), sin, out=qk)
            cache[written] = qkv[:, :, 1:]
            keys, values = cache[read].permute(2, 0, 3, 1, 4)
            with sdpa_kernel(_ATTENTION_BACKENDS):
                mixed = functional.scaled_dot_product_attention(qkv[:, :, 0].transpose(1, 2), keys, values, visible)
            update = functional.linear(mixed.transpose(1, 2).reshape(rows * frames, -1), layer.out)
            residual, hidden = self._add_and_norm.run(residual, (update,), (layer.mlp_norm,))
            update = functional.linear(self._gate_up.run(hidden, layer.gate_up), layer.down)
            residual, hidden = self._add_and_norm.run(residual, (update,), (layer.next_norm,))
        self._outputs[written] = hidden.view(rows, frames, -1)
        return self.vocoder(self._outputs[ring_indices(positions(self.vocoder.context))], start_frames)
