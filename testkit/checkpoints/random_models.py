"""Folders that vLLM can serve with `--load-format dummy`: a family's config and a synthetic tokenizer."""

import json

from testkit.checkpoints import configs
from testkit.checkpoints.formats import MODELOPT_NVFP4, qwen36_mixed

# Jinja drops a template's last line break, and Qwen3-Omni's talker depends on that token.
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "<|im_start|>assistant{{ '\\n' }}"
_MEDIA_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if 'image' in part.type %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'audio' in part.type %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)


def _byte_symbols():
    """The character that a byte-level tokenizer writes for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte) for byte in printable] + [chr(256 + n) for n in range(len(others))]


def _write(folder, config, vocabulary_size, special_tokens, words=None, **tokenizer_settings):
    """Writes the config and a byte-level tokenizer. `special_tokens` and `words` map texts to fixed ids."""
    fixed = {number: text for text, number in (special_tokens | (words or {})).items()}
    symbols = iter(_byte_symbols())
    vocabulary = {fixed.get(number) or next(symbols, f"Ġw{number}"): number for number in range(vocabulary_size)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    files = {
        "config.json": config,
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": n, "content": text, "special": text in special_tokens, **plain} for n, text in fixed.items()
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer_settings},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _write_processor(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _texts(media):
    return {name: text for name, (text, _) in media.items()}


def nvfp4(config, *ignore):
    return MODELOPT_NVFP4.apply(config, {}, "", ["lm_head", *ignore])[0]


def _numbered(first, text):
    return {token: first + n for n, token in enumerate(text.split())}


def gemma(folder, layers=30, storage=MODELOPT_NVFP4):
    """Full size, unless `layers` is given. As published, only the experts are NVFP4, and all the decoder is FP8."""
    if storage is MODELOPT_NVFP4:
        config = nvfp4(configs.gemma(), "*vision*", "*.mlp*", "*.router*", "*.self_attn*")
    else:
        config = storage.apply(configs.gemma(), {}, "", ["lm_head", "re:.*vision.*", "re:.*router.*"])[0]
    text = config["text_config"]
    text |= {"num_hidden_layers": layers, "layer_types": text["layer_types"][:layers]}
    special_tokens = _numbered(
        0, '<pad> <eos> <bos> <|turn> <turn|> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|>'
    )
    special_tokens |= _numbered(20, "<|tool_call> <tool_call|> <|tool_response> <tool_response|>")
    media = {
        "boi_token": ("<|image>", 255999),
        "boa_token": ("<|audio>", 256000),
        "image_token": ("<|image|>", 258880),
        "audio_token": ("<|audio|>", 258881),
        "eoi_token": ("<image|>", 258882),
        "eoa_token": ("<audio|>", 258883),
        "video_token": ("<|video|>", 258884),
    }
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "extra_special_tokens": _texts(media)}
    _write(folder, config, 262144, special_tokens | dict(media.values()), **special)
    return _write_processor(
        folder,
        processor_class="Gemma4Processor",
        image_processor_type="Gemma4ImageProcessor",
        video_processor_type="Gemma4VideoProcessor",
        feature_extractor_type="Gemma4AudioFeatureExtractor",
    )


def gemma_draft(folder):
    """Full size. It uses its target's tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(configs.gemma_draft()))
    return folder


def llama(folder, layers=4, storage=MODELOPT_NVFP4):
    kept = ["lm_head", "*lm_head", "vision_model*", "multi_modal_projector*", "*.self_attn*", "*.router*"]
    config = storage.apply(configs.llama(), {}, "", kept)[0]
    config["text_config"]["num_hidden_layers"] = layers
    special_tokens = _numbered(200000, "<|begin_of_text|> <|header_start|> <|header_end|> <|eot|>")
    special_tokens |= _numbered(200080, "<|image_start|> <|image_end|> <|tile_x_separator|> <|tile_y_separator|>")
    special_tokens |= {"<|image|>": 200090, "<|patch|>": 200092}
    _write(folder, config, 202048, special_tokens, bos_token="<|begin_of_text|>", eos_token="<|eot|>")
    return _write_processor(folder, processor_class="Llama4Processor", image_processor_type="Llama4ImageProcessor")


def nemotron(folder):
    """Full size."""
    config = nvfp4(configs.nemotron(), "*.conv1d", *(f"*.{name}_proj" for name in "qkvo"))
    return write_chatml(folder, config)


def write_chatml(folder, config):
    special_tokens = _numbered(1000, "<|im_start|> <|im_end|>")
    words = _numbered(1010, "<think> </think> <tool_call> </tool_call>")
    return _write(
        folder, config, config["vocab_size"], special_tokens, words, eos_token="<|im_end|>", chat_template=CHATML
    )


def qwen3_thinker_text(folder, storage=MODELOPT_NVFP4):
    """The Thinker's decoder at full size, as a text model."""
    text = configs.qwen3_omni()["thinker_config"]["text_config"]
    shape = text | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    shape["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    routers = [f"model.layers.{number}.mlp.gate" for number in range(shape["num_hidden_layers"])]
    return write_chatml(folder, storage.apply(shape, {}, "", ["lm_head", *routers])[0])


def glm(folder, sparse_attention=True, layers=4, experts=32):
    """These layers and the MTP layer. The draft's head is not ignored, as in the published export."""
    config = configs.glm(layers) | {"n_routed_experts": experts}
    if not sparse_attention:
        config = {name: value for name, value in config.items() if not name.startswith(("index", "q_", "qk_", "kv_"))}
        config |= {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
        config |= {"num_key_value_heads": 8, "head_dim": 128}
    kept = (
        "*.self_attn*",
        "*.shared_experts*",
        "*.mlp.gate",
        "*.eh_proj",
        "*.shared_head*",
        f"model.layers.{layers}.mlp*",
    )
    return write_chatml(folder, nvfp4(config, *kept))


def qwen3_omni(folder):
    """All three stages, with few layers in the thinker, the talker and the encoders."""
    config = nvfp4(configs.qwen3_omni(), "*lm_head", "*audio_tower*", "*visual*", "talker*", "code2wav*", "*.mlp.gate")
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"]["num_hidden_layers"] = 4
    thinker["vision_config"] |= {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    thinker["audio_config"]["encoder_layers"] = 2
    talker["text_config"]["num_hidden_layers"] = talker["accept_hidden_layer"] = 2
    media = {
        "vision_bos_token": ("<|vision_start|>", 151652),
        "vision_eos_token": ("<|vision_end|>", 151653),
        "image_token": ("<|image_pad|>", 151655),
        "video_token": ("<|video_pad|>", 151656),
        "audio_bos_token": ("<|audio_start|>", 151669),
        "audio_eos_token": ("<|audio_end|>", 151670),
        "audio_token": ("<|audio_pad|>", 151675),
    }
    for stage in (thinker, talker):
        stage |= {f"{name}_id": media[name][1] for name in ("image_token", "video_token", "audio_token")}
        stage |= {"audio_start_token_id": 151669, "audio_end_token_id": 151670, "vision_start_token_id": 151652}
        stage |= {"vision_end_token_id": 151653, "position_id_per_seconds": 13, "seconds_per_chunk": 2}
    _write(
        folder,
        config,
        152064,
        _numbered(151643, "<|endoftext|> <|im_start|> <|im_end|>") | dict(media.values()),
        {"user": 872, "system": 8948, "assistant": 77091},
        tokenizer_class="Qwen2Tokenizer",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML.replace("{{ m.content }}", _MEDIA_PARTS),
        extra_special_tokens=_texts(media),
    )
    images = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 3136, "max_pixels": 200704}
    return _write_processor(
        folder,
        processor_class="Qwen3OmniMoeProcessor",
        image_processor_type="Qwen2VLImageProcessor",
        video_processor_type="Qwen2VLVideoProcessor",
        feature_extractor_type="WhisperFeatureExtractor",
        feature_size=128,
        **images,
    )


def qwen36(folder, storage=MODELOPT_NVFP4):
    """Full size. NVFP4 is NVIDIA's mix with FP8, and another format covers the layers that Qwen's FP8 export does."""
    config = configs.qwen36()
    if storage is MODELOPT_NVFP4:
        config = qwen36_mixed(config)
    else:
        gates = ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate", "mlp.shared_expert_gate")
        block = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
        layers, blocks = range(config["text_config"]["num_hidden_layers"]), range(config["vision_config"]["depth"])
        kept = [f"model.language_model.layers.{n}.{name}" for n in layers for name in gates]
        kept += [f"model.visual.blocks.{n}.{name}" for n in blocks for name in block]
        kept += ["model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2", "lm_head"]
        config = storage.apply(config, {}, "", kept)[0]
    special_tokens = _numbered(248044, "<|endoftext|> <|im_start|> <|im_end|>")
    special_tokens |= _numbered(248053, "<|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>")
    words = _numbered(248058, "<tool_call> </tool_call>") | _numbered(248068, "<think> </think>")
    thinking = "<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"
    template = CHATML.replace("{{ m.content }}", _MEDIA_PARTS) + thinking
    settings = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": template}
    _write(folder, config, 248320, special_tokens, words, **settings)
    return _write_processor(
        folder,
        processor_class="Qwen3VLProcessor",
        image_processor_type="Qwen2VLImageProcessor",
        video_processor_type="Qwen3VLVideoProcessor",
        size={"shortest_edge": 2**16, "longest_edge": 2**24},
        patch_size=16,
        merge_size=2,
        temporal_patch_size=2,
    )
