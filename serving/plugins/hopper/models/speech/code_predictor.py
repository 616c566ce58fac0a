"""The code predictor: a small dense decoder that samples a frame's other codes, one after another, from its first."""

from typing import Any

import torch
from torch import Tensor

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.support import require, require_bf16
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear.bf16 import Bf16Linear
from serving.plugins.hopper.ops.norm import AddRmsNorm
from serving.plugins.hopper.ops.speech.attention import HEAD_SIZE, PredictorAttention
from serving.plugins.hopper.ops.speech.sampling import CodeSampler


class CodePredictor:
    """Position 0 is the talker's hidden state, and position n + 1 the embedding of code n."""

    def __init__(self, module: Any, top_k: int, top_p: float) -> None:
        """Raises `UnsupportedLayerError` for a module that it cannot reproduce."""
        config, self._module, self._model = module.config, module, module.model
        require_bf16(*module.parameters())
        require(not config.attention_bias, "a bias")
        self._groups, hidden, epsilon = config.num_code_groups, config.hidden_size, config.rms_norm_eps
        heads = config.num_attention_heads, config.num_key_value_heads
        self._attention = PredictorAttention(*heads, self._groups, epsilon)
        require(config.head_dim == HEAD_SIZE and self._attention.is_supported, "this attention shape")
        self._sampler = CodeSampler(config.vocab_size, hidden, top_k if top_k > 0 else config.vocab_size, top_p)
        require(self._sampler.is_supported, "this codebook size or top-k")

        self._norm, self._add_and_norm = AddRmsNorm(hidden, epsilon, branches=0), AddRmsNorm(hidden, epsilon)
        first = self._model.layers[0]
        self._qkv = Bf16Linear(*first.self_attn.qkv_proj.weight.shape)
        self._out = Bf16Linear(*first.self_attn.o_proj.weight.shape)
        self._gate_up = Bf16Linear(2 * config.intermediate_size, hidden, Activation.SILU)
        self._down, self._head = Bf16Linear(hidden, config.intermediate_size), Bf16Linear(config.vocab_size, hidden)
        linears = self._qkv, self._out, self._gate_up, self._down, self._head
        require(all(linear.is_supported for linear in linears), "dense layers of this shape")

        frequencies = self._model.rotary_emb.inv_freq.float()
        angles = torch.outer(torch.arange(self._groups, device=frequencies.device).float(), frequencies)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        others = (op.kernel for op in (self._attention, self._sampler, self._norm, self._add_and_norm))
        load_kernels({*others, *(kernel for linear in linears for kernel in linear.kernels)})

    def sample(self, hidden: Tensor, first_codes: Tensor, first_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the frames' codes, int64 [tokens, groups], and the sum of each frame's embeddings.

        hidden, first_embeddings: BF16 [tokens, hidden_size]
        first_codes: int64 [tokens]
        """
        tokens = hidden.shape[0]
        embeddings = hidden.new_empty(self._groups, *hidden.shape)
        codes = first_codes.new_empty(self._groups, tokens)
        embeddings[0], codes[0] = first_embeddings, first_codes
        uniforms = torch.rand(self._groups - 1, tokens, dtype=torch.float32, device=hidden.device)
        cache = self._start(hidden)
        for group, table in enumerate(self._model.codec_embedding):
            logits = self._logits(embeddings[group], group, cache)
            self._sampler.run(logits, uniforms[group], table.weight, codes[group + 1], embeddings[group + 1])
        return codes.T.contiguous(), embeddings.sum(0)

    def forced_logits(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        """Returns the logits of all codes but the first, BF16 [groups - 1, tokens, vocabulary].

        hidden: BF16 [tokens, hidden_size]
        embeddings: BF16 [groups, tokens, hidden_size], of given codes
        """
        cache = self._start(hidden)
        return torch.stack([self._logits(embeddings[group], group, cache) for group in range(self._groups - 1)])

    def _start(self, hidden: Tensor) -> Tensor:
        """Returns a new KV cache, with position 0 written."""
        cache = hidden.new_empty(len(self._model.layers), *self._attention.cache_shape(hidden.shape[0]))
        self._decode(hidden.contiguous(), 0, cache)
        return cache

    def _logits(self, embeddings: Tensor, group: int, cache: Tensor) -> Tensor:
        return self._head.run(self._decode(embeddings, group + 1, cache), self._module.lm_head[group].weight)

    def _decode(self, inputs: Tensor, position: int, cache: Tensor) -> Tensor:
        layers = self._model.layers
        norms = [*(layer.input_layernorm for layer in layers), self._model.norm]
        residual, hidden = self._norm.run(inputs, (), (norms[0].weight,))
        for layer, layer_cache, next_norm in zip(layers, cache, norms[1:], strict=True):
            block, mlp = layer.self_attn, layer.mlp
            qkv, qk_norms = self._qkv.run(hidden, block.qkv_proj.weight), (block.q_norm.weight, block.k_norm.weight)
            attended = self._attention.run(qkv, qk_norms, self._cos_sin, layer_cache, position)
            update = self._out.run(attended, block.o_proj.weight)
            residual, hidden = self._add_and_norm.run(residual, (update,), (layer.post_attention_layernorm.weight,))
            update = self._down.run(self._gate_up.run(hidden, mlp.gate_up_proj.weight), mlp.down_proj.weight)
            residual, hidden = self._add_and_norm.run(residual, (update,), (next_norm.weight,))
        return hidden
