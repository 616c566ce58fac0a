"""Small random checkpoints of the recipes' families, in their exporters' formats. Needs an engine's interpreter.

The weights are scaled so that every layer affects the output and the next-token distribution is peaked.
"""

import json
import re

import torch
import transformers
from compressed_tensors.compressors import pack_fp4_to_uint8, pack_to_int32
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from testkit.checkpoints import configs, formats

VOCABULARY, HIDDEN, WINDOW = 1024, 256, 16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SMALL = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "intermediate_size": 256, "num_attention_heads": 4}


def gemma():
    config = configs.gemma()
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "sliding_window": WINDOW}
    config["text_config"] |= {"layer_types": ["sliding_attention", "full_attention"], "moe_intermediate_size": 128}
    config["text_config"] |= {"num_experts": 8, "top_k_experts": 2, "final_logit_softcapping": 30.0}
    config["vision_config"] |= {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    return config


def llama():
    config = configs.llama()
    config["text_config"] |= SMALL | {"num_hidden_layers": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config["text_config"] |= {"attention_chunk_size": WINDOW, "max_position_embeddings": 16384}
    config["vision_config"] |= {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 256}
    config["vision_config"] |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)
    return config


def glm():
    experts = {"n_routed_experts": 16, "moe_intermediate_size": 128, "first_k_dense_replace": 1}
    attention = {"num_key_value_heads": 4, "q_lora_rank": 128, "index_topk": WINDOW}
    return configs.glm(layers=4) | SMALL | experts | attention | {"num_nextn_predict_layers": 0}


def nemotron():
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 256}
    layers = {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*E", "mamba_num_heads": 8, "chunk_size": WINDOW}
    return configs.nemotron() | SMALL | experts | layers


def qwen3_omni():
    config = configs.qwen3_omni() | {"enable_audio_output": False}
    thinker = config["thinker_config"]
    thinker["text_config"] |= SMALL | {"num_hidden_layers": 2, "num_experts": 16, "moe_intermediate_size": 128}
    thinker["vision_config"] |= {
        "depth": 1,
        "deepstack_visual_indexes": [],
        "hidden_size": 64,
        "out_hidden_size": HIDDEN,
    }
    thinker["audio_config"] |= {"encoder_layers": 1, "d_model": 40, "downsample_hidden_size": 8, "output_dim": HIDDEN}
    return config


def qwen36():
    config = configs.qwen36()
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config["text_config"] |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 16}
    config["text_config"] |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    config["vision_config"] |= {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": HIDDEN}
    return config


def _blocks(weight, rows, columns):
    """Returns each block's absolute maximum, and a function that expands per-block values to the matrix's shape."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    return largest, lambda each: torch.kron(each.float(), torch.ones(rows, columns))[: len(weight), : weight.shape[1]]


def _nvfp4(weight):
    largest, expand = _blocks(weight, 1, 16)
    global_scale = largest.max() / (6 * 448)
    scales = (largest / 6 / global_scale).clamp(min=2**-9).to(torch.float8_e4m3fn)
    steps = expand(scales) * global_scale
    values = FP4[torch.bucketize((weight / steps).abs().contiguous(), (FP4[1:] + FP4[:-1]) / 2)] * weight.sign()
    return pack_fp4_to_uint8(values), scales, global_scale, values * steps


def modelopt_nvfp4(weight):
    packed, scales, global_scale, dequantized = _nvfp4(weight)
    return {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(0.01),
    }, dequantized


def compressed_nvfp4(weight):
    packed, scales, global_scale, dequantized = _nvfp4(weight)
    inverses = {"weight_global_scale": 1 / global_scale[None], "input_global_scale": torch.tensor([100.0])}
    return {"weight_packed": packed, "weight_scale": scales, **inverses}, dequantized


def _fp8(weight, rows, columns, dtype=torch.float32):
    largest, expand = _blocks(weight, rows, columns)
    scales = (largest / 440).to(dtype)
    stored = (weight / expand(scales)).to(torch.float8_e4m3fn)
    return stored, scales, stored.float() * expand(scales)


def modelopt_fp8(weight):
    stored, scale, dequantized = _fp8(weight, *weight.shape)
    return {"weight": stored, "weight_scale": scale[0, 0], "input_scale": torch.tensor(0.05)}, dequantized


def _fusable_fp8(weight):
    """ModelOpt gives layers with the same input one scale. This one depends only on the input's width."""
    scale = torch.tensor(8 / weight.shape[1] ** 0.5 / 448)
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": scale, "input_scale": torch.tensor(0.05)}, stored.float() * scale


def compressed_fp8(weight):
    stored, scales, dequantized = _fp8(weight, 1, weight.shape[1], torch.bfloat16)
    return {"weight": stored, "weight_scale": scales}, dequantized


def block_fp8(weight):
    stored, scales, dequantized = _fp8(weight, 128, 128)
    return {"weight": stored, "weight_scale_inv": scales}, dequantized


def compressed_int4(weight):
    largest, expand = _blocks(weight, 1, 128)
    scales = (largest / 7).bfloat16()
    values = (weight / expand(scales)).round().clamp(-8, 7)
    packed = pack_to_int32(values.to(torch.int8), 4)
    parts = {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return parts, values * expand(scales)


def qwen36_mixed(name):
    """Returns the function that quantizes this tensor."""
    return _fusable_fp8 if re.search(formats.QWEN36_FP8, name) else modelopt_nvfp4


def _random_model(settings, embedding_gain):
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = getattr(transformers, settings["architectures"][0])._from_config(config, dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            inputs = tensor.shape[1] if "feed_forward.experts" in name else tensor.shape[-1]
            tensor.normal_(std=(4 if "lm_head" in name or "embed" in name else 1) / inputs**0.5)
        elif "norm" in name or "scal" in name or "correction" in name:
            tensor.add_(torch.randn_like(tensor) / 10)
        elif name.endswith("linear_attn.dt_bias"):
            tensor.uniform_(-7, -2)  # With Transformers' initial value, the state would last about one token.
        # Gemma leaves its attention scores unscaled.
        tensor.mul_(0.1 if "gemma" in settings["model_type"] and "q_norm" in name else 1)
        tensor.mul_(embedding_gain if name.endswith(("embed_tokens.weight", ".embeddings.weight")) else 1)
        if name.endswith("language_model.norm.weight"):
            tensor[::2] *= -1  # A tied head would otherwise always repeat the last token.
        tensor.copy_(tensor.bfloat16())
    return model


def _matrices(name, tensor):
    """Returns the linear layers in a tensor, as views of it."""
    experts, _, stack = name.rpartition(".")
    if not experts.endswith(".experts"):
        return {experts: tensor} if tensor.ndim == 2 else {}
    tensor = tensor.transpose(1, 2) if "feed_forward" in name else tensor
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return {
        f"{experts}.{number}.{part}": matrix
        for number, both in enumerate(tensor)
        for part, matrix in zip(parts, both.chunk(len(parts)), strict=True)
    }


def _stacked(name, tensor, quantize):
    """ModelOpt quantizes Llama 4's experts as one matrix, and stores them stacked with their inputs first."""
    count, inputs, outputs = tensor.shape
    parts, dequantized = quantize(tensor.transpose(1, 2).flatten(0, 1))
    tensor.copy_(dequantized.view(count, outputs, inputs).transpose(1, 2))
    transposed = {part: t.view(count, outputs, -1).transpose(1, 2) if t.ndim else t for part, t in parts.items()}
    return {name if part == "weight" else f"{name}_{part}": t for part, t in transposed.items()}


def _as_published(name):
    """Restores the published names of Qwen3-Omni's thinker, which Transformers saves nested as in memory."""
    name = re.sub(r"^thinker\.model\.(?=audio_tower|visual)", "thinker.", name)
    return name.replace("thinker.model.language_model.", "thinker.model.")


@torch.no_grad()
def write(folder, settings, quantize=None, layers=r"\.experts\.", embedding_gain=1):
    """Writes a checkpoint, quantizing the layers that match. Returns the Transformers model, dequantized."""
    model, stored, unquantized = _random_model(settings, embedding_gain), {}, []
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    for name, tensor in model.state_dict().items():
        matrices = _matrices(name, tensor)
        if not (quantize and matrices and re.search(layers, name)):
            unquantized += matrices
            kept = tensor if name.endswith("e_score_correction_bias") else tensor.bfloat16()
            stored |= {} if name in tied else revert_weight_conversion(model, {name: kept})
        elif "feed_forward.experts" in name and quantize in (modelopt_nvfp4, modelopt_fp8):
            stored |= _stacked(name, tensor, quantize)
        else:
            for layer, matrix in matrices.items():
                parts, dequantized = (quantize(name) if quantize is qwen36_mixed else quantize)(matrix)
                matrix.copy_(dequantized)
                layer = layer.replace("model.", "backbone.") if settings["model_type"] == "nemotron_h" else layer
                stored |= {f"{layer}.{part}": t for part, t in parts.items()}
    stored = {_as_published(name): tensor for name, tensor in stored.items()}
    if quantize is qwen36_mixed:
        settings = formats.qwen36_mixed(settings)
    elif quantize:
        settings = getattr(formats, quantize.__name__.upper()).apply(settings, {}, "", unquantized)[0]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    return model
