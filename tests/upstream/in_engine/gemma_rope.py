"""RoPE in a full-attention layer of Gemma-4, with and without a scaling factor."""

import copy

import torch
from vllm.model_executor.models.gemma4 import Gemma4Attention

from serving.in_engine.fake_gpu.layers import worker_context

FACTOR, HEAD, POSITIONS = 8, 512, 128


def _rotated(text_config, positions, **rope):
    config = copy.deepcopy(text_config)
    config.rope_parameters["full_attention"] |= rope
    prefix = f"model.layers.{config.layer_types.index('full_attention')}.self_attn"
    with worker_context():
        attention = Gemma4Attention(config, HEAD, 1, 1, HEAD, POSITIONS, prefix=prefix)
    return attention.rotary_emb.forward_native(positions, torch.ones(len(positions), HEAD))[0]


def observe(recipes):
    config = recipes.server("gemma-4").engine.model_config.hf_text_config
    positions = torch.arange(0, POSITIONS, FACTOR)
    stretched = _rotated(config, positions, factor=FACTOR)
    plain = {"divided positions": positions // FACTOR, "same positions": positions}
    return {name: (stretched - _rotated(config, each)).abs().max().item() for name, each in plain.items()}
