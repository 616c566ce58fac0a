"""Run by an engine: random weights of the right sizes for a Qwen3-MoE, Qwen3.6 or Gemma-4, in NVFP4, FP8 or BF16.

vLLM's dummy weights give every token the same experts. With these, a hidden state depends mostly on its token, so
routing varies and greedy streams stay apart. A tensor is drawn from its name, so all formats have the same routers.
"""

import zlib

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

# The standard deviation of the logarithm of a router's row lengths. An expert with a long row wins more often.
SKEW = 0.35
# The largest bias of a sigmoid router's scores.
ROUTER_BIAS = 0.02
# Attention averages over tokens. At full strength it would make all hidden states alike within a few layers.
ATTENTION_GAIN = 0.1
# Gemma normalizes what a block adds, so its norms hold the gains. Its scores are scaled by the query's norm alone.
GEMMA_NORMS = {"post_attention_layernorm": ATTENTION_GAIN, "post_feedforward_layernorm": 0.25, "self_attn.q_norm": 0.06}
FP8_SIZE, FP8_MAX = 100, 448
# A static FP8 input scale that clips only beyond 22 times a normalized input's RMS.
FP8_INPUT_SCALE = 0.05
# Root mean squares: of FP4's sixteen codes, and of block scales that are uniform from 128 to the largest.
FP4_SIZE, BLOCK_SCALE_SIZE = 2.93, 302


def _fill_matrix(tensors, prefix, gain, draw):
    """Draws weights that scale their input's RMS by `gain`."""
    weight = tensors[f"{prefix}weight"]
    deviation = gain / (weight.shape[-1] * (2 if weight.dtype == torch.uint8 else 1)) ** 0.5
    if weight.dtype == torch.uint8:
        weight.random_(0, 256, generator=draw)
        scales = tensors[f"{prefix}weight_scale"]
        scales.copy_(torch.empty_like(scales.data, dtype=torch.bfloat16).uniform_(128, FP8_MAX, generator=draw))
        tensors[f"{prefix}weight_scale_2"].fill_(deviation / (FP4_SIZE * BLOCK_SCALE_SIZE))
        tensors[f"{prefix}input_scale"].fill_(1 / FP8_MAX)
    elif weight.dtype == torch.float8_e4m3fn:
        values = torch.empty_like(weight.data, dtype=torch.bfloat16).normal_(0, FP8_SIZE, generator=draw)
        weight.copy_(values.clamp_(-FP8_MAX, FP8_MAX))
        (scales,) = (tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}weight_scale"))
        scales.fill_(deviation / FP8_SIZE)
        if f"{prefix}input_scale" in tensors:
            tensors[f"{prefix}input_scale"].fill_(FP8_INPUT_SCALE)
    else:
        weight.normal_(0, deviation, generator=draw)


@torch.no_grad()
def fill(model):
    """Call before vLLM repacks the weights. Most norms and the KV cache scales keep their initial values."""
    gemma = any(name.endswith("post_feedforward_layernorm") for name, _ in model.named_modules())
    for name, module in model.named_modules():
        tensors = {key: parameter.data for key, parameter in module.named_parameters(recurse=False)}
        # A tower that is switched off stays on the meta device, and a draft model's unused head is empty.
        if not tensors or any(tensor.is_meta or not tensor.numel() for tensor in tensors.values()):
            continue
        draw = torch.Generator(next(iter(tensors.values())).device).manual_seed(zlib.crc32(name.encode()))
        for prefix in ("", "w13_", "w2_"):
            if f"{prefix}weight" in tensors and tensors[f"{prefix}weight"].ndim > 1:
                _fill_matrix(tensors, prefix, ATTENTION_GAIN if name.endswith(("o_proj", "out_proj")) else 1, draw)
        if "bias" in tensors:
            tensors["bias"].zero_()
        if isinstance(module, GateLinear):
            if "e_score_correction_bias" in tensors:
                tensors["e_score_correction_bias"].uniform_(0, ROUTER_BIAS, generator=draw)
            module.weight.mul_(torch.empty_like(tensors["weight"][:, :1]).log_normal_(0, SKEW, generator=draw))
        elif isinstance(module, VocabParallelEmbedding) and not (gemma or isinstance(module, ParallelLMHead)):
            # Gemma scales its embedding like this itself.
            module.weight.mul_(module.weight.shape[1] ** 0.5)
        elif name.endswith(".router") and "scale" in tensors:
            module.scale.fill_(len(module.scale) ** 0.5)
        elif name.endswith("model.norm"):
            # A norm whose weight starts at zero scales by one plus its weight.
            offset = 0 if module.weight.any() else 1
            # Without these signs, a head that is tied to the embedding would repeat its input.
            module.weight.copy_(tensors["weight"].normal_(generator=draw).sign() - offset)
        elif "A_log" in tensors:
            # DeltaNet's heads then keep their state for between one token and a thousand.
            tensors["A_log"].uniform_(1, 16, generator=draw).log_()
            tensors["dt_bias"].uniform_(-7, -2, generator=draw)
        elif gemma and (gains := [gain for ending, gain in GEMMA_NORMS.items() if name.endswith(ending)]):
            module.weight.fill_(gains[0])
