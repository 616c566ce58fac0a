"""`accuracy_checkpoints NAME FOLDER` writes a checkpoint for the accuracy tests.

Attention has a gain of 1, and every token is routed to every expert, so that rounding cannot change the routing.
"""

import json
import sys
import wave
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional

from testkit.checkpoints import configs, random_models, random_weights
from testkit.checkpoints.tiny_qwen import qwen3_moe
from testkit.layers.random_layer import random_projection
from tests.gpu.small_decoders import kv_scales

WEIGHTS = "model.safetensors"
HIDDEN, VOCABULARY = 512, 1024
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 128}
FP8_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
# With a small RoPE base, every frequency rotates within a short prompt.
SMALL_ROPE_BASE = {"rope_type": "default", "rope_theta": 100.0}
# Like Qwen3-Omni's own template, this puts a placeholder at each image's and audio clip's position.
CONTENT_TEMPLATE = """{% for part in m.content %}\
{% if 'image' in part.type %}<|vision_start|><|image_pad|><|vision_end|>\
{% elif 'audio' in part.type %}<|audio_start|><|audio_pad|><|audio_end|>\
{% else %}{{ part.text }}{% endif %}{% endfor %}"""


def _random_tensors(folder, config, layers, embedding_gain):
    """Write and return random tensors. Layers that match the pattern `layers` are NVFP4."""
    random_weights.write(folder, config, random_weights.modelopt_nvfp4, layers, embedding_gain)
    return {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}


def _save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)


def _update(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def _with_kv_scales(config, tensors, prefix, layers):
    for layer in range(layers):
        for name, scale in zip("kv", kv_scales(layer), strict=True):
            tensors[f"{prefix}.layers.{layer}.self_attn.{name}_proj.{name}_scale"] = torch.tensor(scale)
    return config | {"quantization_config": config["quantization_config"] | FP8_CACHE}


def _sharpen_attention(tensors):
    """Scale the queries up. Otherwise attention averages so many tokens that it adds little in a long prompt."""
    for name in tensors:
        if name.endswith("q_norm.weight"):
            tensors[name] *= 2


def _write_media(folder, width, height):
    """Write two images and two audio clips. They vary from patch to patch, and from frame to frame."""
    for name in ("given", "other"):
        pixels = functional.interpolate(torch.rand(1, 3, height // 8, width // 8), (height, width))[0]
        Image.fromarray((255 * pixels).byte().permute(1, 2, 0).numpy()).save(folder / f"{name}.png")
        pitches = (100 + 4000 * torch.rand(3, 150)).repeat_interleave(640, 1).double()
        samples = (2 * torch.pi * pitches.cumsum(1) / 16000).sin().mean(0) / 2 + torch.randn(pitches.shape[1]) / 50
        with wave.open(str(folder / f"{name}.wav"), "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes((samples * 2**15).short().numpy().tobytes())


def _shrink_gemmas_vocabulary(folder):
    """Move the special media tokens to the end of a small vocabulary, and return their ids by config key."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = [each for each in tokenizer["added_tokens"] if each["id"] >= VOCABULARY]
    first = VOCABULARY - len(special)
    vocabulary = {text: number for text, number in tokenizer["model"]["vocab"].items() if number < first}
    for number, token in enumerate(special, first):
        token["id"] = vocabulary[token["content"]] = number
    tokenizer["model"]["vocab"] = vocabulary
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    names = json.loads((folder / "tokenizer_config.json").read_text())["extra_special_tokens"]
    return {f"{name}_id": vocabulary[text] for name, text in names.items()}


def gemma(folder):
    """Write Gemma with FP8 KV scales and an MTP draft. Head sizes, GQA groups and the window are the real model's."""
    config = json.loads((random_models.gemma(folder) / "config.json").read_text())
    published = {"quantization_config": config.pop("quantization_config")}
    special = _shrink_gemmas_vocabulary(folder)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    small = heads | {"hidden_size": HIDDEN, "intermediate_size": 256, "vocab_size": VOCABULARY}
    small |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    small |= {"max_position_embeddings": 4096}
    config["text_config"] |= small | EXPERTS | {"top_k_experts": 4, "final_logit_softcapping": 30.0}
    config["vision_config"] |= configs.decoder(1, 288, 4, 4, 72, intermediate_size=512, position_embedding_size=128)
    config |= special | {"eoa_token_index": special["eoa_token_id"]}
    # With a tied head, greedy decoding soon alternates between two tokens.
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
    tensors = _random_tensors(folder, config, r"\.experts\.", embedding_gain=1)
    # Keep the model from generating a media placeholder token.
    tensors["lm_head.weight"][list(special.values())] /= 8
    _save(folder, _with_kv_scales(config | published, tensors, "model.language_model", 3), tensors)
    _write_media(folder, 912, 672)

    draft = configs.gemma_draft() | {"backbone_hidden_size": HIDDEN}
    draft["text_config"] |= small | {"num_kv_shared_layers": 3}
    _save(folder / "draft", draft, _draft_tensors(tensors))


def _draft_tensors(target):
    """Return a draft that predicts what the target would from the last token alone, so it is sometimes accepted."""
    # Its embedding serves only as its head.
    tensors = {"model.embed_tokens.weight": target["lm_head.weight"]}
    tensors["model.norm.weight"] = target["model.language_model.norm.weight"]
    tensors["pre_projection.weight"] = torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16)
    tensors["post_projection.weight"] = torch.eye(HIDDEN, dtype=torch.bfloat16)
    adding = ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
    others = ("q_proj.weight", "o_proj.weight", "q_norm.weight", "input_layernorm.weight", "layer_scalar")
    for name, tensor in target.items():
        wanted = name.endswith((*adding, *others, "pre_feedforward_layernorm.weight")) or ".mlp." in name
        if wanted and ".language_model." in name:
            tensors[name.replace(".language_model", "")] = tensor / (8 if name.endswith(adding) else 1)
    return tensors


def qwen(folder):
    """Write Qwen with FP8 KV scales. It reveals a wrong V scale, which Gemma's post-attention norm would hide."""
    shape = {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "num_experts_per_tok": 4,
        "rope_parameters": SMALL_ROPE_BASE,
    }
    config, _ = qwen3_moe(**shape, **EXPERTS, norm_topk_prob=True)
    random_models.write_chatml(folder, config)
    tensors = _random_tensors(folder, config, r"_proj", embedding_gain=5)
    _sharpen_attention(tensors)
    _save(folder, _with_kv_scales(random_models.nvfp4(config, "*.mlp.gate"), tensors, "model", 3), tensors)


def omni(folder):
    """Write the thinker alone, which still keeps a layer's input for the talker. Three layers get deepstack inputs."""
    config = json.loads((random_models.qwen3_omni(folder) / "config.json").read_text()) | {"enable_audio_output": False}
    published = {"quantization_config": config.pop("quantization_config")}
    thinker, hidden = config["thinker_config"], 256
    text = configs.decoder(4, hidden, 8, 1, 128, **EXPERTS, num_experts_per_tok=4, norm_topk_prob=True)
    thinker["text_config"] |= text | {"rope_parameters": thinker["text_config"]["rope_parameters"] | SMALL_ROPE_BASE}
    thinker["vision_config"] |= {
        "hidden_size": 288,
        "num_heads": 4,
        "intermediate_size": 512,
        "out_hidden_size": hidden,
    }
    thinker["audio_config"] |= {"d_model": 256, "encoder_attention_heads": 4, "encoder_ffn_dim": 512}
    thinker["audio_config"] |= {"downsample_hidden_size": 16, "output_dim": hidden}
    config["talker_config"]["accept_hidden_layer"] = 3
    tensors = _random_tensors(folder, config, r"^(?!.*(audio_tower|visual)).*_proj", embedding_gain=3)
    _sharpen_attention(tensors)
    # Keep the model from generating a media placeholder token.
    tensors["thinker.lm_head.weight"][config["thinker_config"]["vision_start_token_id"] :] /= 8
    _save(folder, config | published, tensors)
    _write_media(folder, 448, 256)
    _update(
        folder / "tokenizer_config.json",
        chat_template=random_models.CHATML.replace("{{ m.content }}", CONTENT_TEMPLATE),
    )


def head(folder):
    """Write an LM head of Qwen3.6's size, calibrated for 4-bit activations, on one unquantized dense layer."""
    rows, hidden = 248320, 2048
    shape = configs.decoder(1, hidden, 8, 8, 128, intermediate_size=256, max_position_embeddings=4096)
    config = configs.family("Qwen3ForCausalLM", "qwen3", **shape, vocab_size=VOCABULARY, tie_word_embeddings=False)
    random_models.write_chatml(folder, config | {"vocab_size": rows})
    random_weights.write(folder, config, embedding_gain=10)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][torch.arange(rows) % VOCABULARY]
    values, scales, global_scale = (each[0] for each in random_projection(1, rows, hidden))
    parts = {
        "weight": values,
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(0.01),
    }
    tensors |= {f"lm_head.{name}": tensor for name, tensor in parts.items()}
    config = random_models.nvfp4(config | {"vocab_size": rows})
    config["quantization_config"]["ignore"] = ["model.layers*"]
    _save(folder, config, tensors)


if __name__ == "__main__":
    {"gemma": gemma, "qwen": qwen, "omni": omni, "head": head}[sys.argv[1]](Path(sys.argv[2]))
