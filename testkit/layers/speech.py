"""Transformers' code predictor and code2wav with random weights, and float32 versions of the speech kernels."""

import copy
import re

import torch
from torch import nn
from torch.nn import functional
from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as configuration
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

ROPE = {"rope_type": "default", "rope_theta": 1e6}
# Settings that shrink the published sizes, which are the defaults.
TINY_PREDICTOR = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
TINY_PREDICTOR |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY_CODE2WAV = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "decoder_dim": 128}
TINY_CODE2WAV |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def code2wav_tensor(name, like):
    """Draws a tensor at a size at which it affects the audio, and the audio is not clipped."""
    noise = torch.randn_like(like)
    if name.endswith((".bias", ".alpha", ".beta", ".gamma", "layer_scale.scale")):
        return noise * (0.02 if name.endswith(".bias") else 0.3)
    if like.ndim == 1:
        return 1 + noise / 10
    inputs = 2 * len(like) if re.search(r"(upsample\.\d\.0|block\.1)\.conv", name) else like[0].numel()
    gain = 0.1 if len(like) == 1 else 0.4 if ".conv2." in name else 0.8
    return noise * gain / inputs**0.5


def _predictor_tensor(name, like):
    noise = torch.randn_like(like)
    if like.ndim == 1:
        return 1 + noise / 10
    return noise / 4 if "embedding" in name else noise * (4 if "head" in name else 1) / like.shape[1] ** 0.5


def _in_both_precisions(model, draw):
    """Returns the model in float32 and in BF16, with the same weights. RoPE's frequencies stay in float32."""
    rounded = copy.deepcopy(model.float().eval().requires_grad_(False))
    for (name, exact), other in zip(model.named_parameters(), rounded.parameters(), strict=True):
        other.data = draw(name, exact).bfloat16()
        exact.copy_(other)
    return model, rounded


def random_code2wav(**settings):
    config = configuration.Qwen3OmniMoeCode2WavConfig(**settings)
    return _in_both_precisions(modeling.Qwen3OmniMoeCode2Wav(config), code2wav_tensor)


def random_predictor(**settings):
    """The BF16 model also has the merged projections of vllm-omni's."""
    config = configuration.Qwen3OmniMoeTalkerCodePredictorConfig(num_code_groups=16, rope_parameters=ROPE, **settings)
    model = modeling.Qwen3OmniMoeTalkerCodePredictorModelForConditionalGeneration(config)
    exact, rounded = _in_both_precisions(model, _predictor_tensor)
    for layer in rounded.model.layers:
        block, mlp = layer.self_attn, layer.mlp
        block.qkv_proj = _merged(block.q_proj, block.k_proj, block.v_proj)
        mlp.gate_up_proj = _merged(mlp.gate_proj, mlp.up_proj)
    return exact, rounded


def _merged(*linears):
    merged = nn.Module()
    merged.weight = nn.Parameter(torch.cat([each.weight for each in linears]), requires_grad=False)
    return merged


def predictor_logits(model, hidden, embeddings):
    """Transformers' result for `CodePredictor.forced_logits`."""
    inputs = torch.cat([hidden[None], embeddings[:-1]]).transpose(0, 1).to(model.lm_head[0].weight.dtype)
    outputs = model.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
    return torch.stack([head(outputs[:, group + 1]) for group, head in enumerate(model.lm_head)])


def sample_code(logits, uniforms, top_k, top_p):
    """Returns each row's code, and how far its uniform is from picking another."""
    ordered, codes = logits.double().sort(descending=True, stable=True)
    probabilities = ordered.masked_fill(ordered < ordered[:, top_k - 1, None], -torch.inf).softmax(1)
    before = probabilities.cumsum(1) - probabilities
    kept = probabilities * ((before < top_p) | (before == 0))
    ends = kept.cumsum(1) / kept.sum(1, keepdim=True) - uniforms[:, None]
    margins = torch.minimum(ends.abs().amin(1), (before - top_p).abs().amin(1) if 0 < top_p < 1 else ends[:, -1])
    return codes.gather(1, (ends <= 0).sum(1, keepdim=True))[:, 0], margins


def bf16_moe(hidden, weights, ids, experts):
    def mlp(gate_up, down):
        gate, up = (hidden.float() @ gate_up.float().T).chunk(2, 1)
        return functional.silu(gate) * up @ down.float().T

    shared = (
        mlp(experts.shared_gate_up, experts.shared_down) * (hidden.float() @ experts.shared_gate.float().T).sigmoid()
    )
    for expert in ids[ids >= 0].unique().tolist():
        shared += mlp(experts.gate_up[expert], experts.down[expert]) * (weights * (ids == expert)).sum(1, keepdim=True)
    return shared
