"""Synthetic tokenizers, chat templates and multimodal processors for the models in `architectures`."""

import json

TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
_WORDS = ("<unk>", "<s>", "</s>", "Hello", ",", "world", "user", "assistant", *("\n" * n for n in range(1, 5)))


def write_tokenizer(folder, size, special_tokens=(), **settings):
    """Writes a word-level tokenizer. `special_tokens` maps each named special token to its text and id."""
    special_tokens = dict(special_tokens)
    special = dict(enumerate(_WORDS[:3])) | {number: text for text, number in special_tokens.values()}
    words = dict(enumerate(_WORDS)) | special
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocabulary = {words.get(number) or f"w{number}": number for number in range(size)}
    tokenizer = {
        "added_tokens": [{"id": number, "content": text, **flags} for number, text in special.items()],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    named = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    named["extra_special_tokens"] = {name: text for name, (text, _) in special_tokens.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **named, **settings})
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def _special_tokens(first, **texts):
    return {f"{name}_token": (text, first + n) for n, (name, text) in enumerate(texts.items())}


def _qwen(first, processor, video, patch):
    special_tokens = _special_tokens(
        first, vision_start="<|vision_start|>", vision_end="<|vision_end|>", vision_pad="<|vision_pad|>"
    )
    special_tokens |= _special_tokens(first + 3, image="<|image_pad|>", video="<|video_pad|>")
    sizes = {"patch_size": patch, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 2**21}}
    return (
        special_tokens,
        processor,
        {"image_processor_type": "Qwen2VLImageProcessor", "video_processor_type": video, **sizes},
    )


_QWEN3 = ("Qwen3VLProcessor", "Qwen3VLVideoProcessor", 16)
# By model type: the tokens that the processor looks for, at the ids in the config, its class and its settings.
_MEDIA = {
    "qwen2_5_vl": _qwen(151652, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 14),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _qwen(151652, *_QWEN3)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen(248053, *_QWEN3)),
    "gemma3": (
        _special_tokens(255999, boi="<start_of_image>", eoi="<end_of_image>")
        | _special_tokens(262144, image="<image_soft_token>"),
        "Gemma3Processor",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    ),
    "gemma4": (
        _special_tokens(255999, boi="<|image>", boa="<|audio>")
        | _special_tokens(
            258880, image="<|image|>", audio="<|audio|>", eoi="<image|>", eoa="<audio|>", video="<|video|>"
        ),
        "Gemma4Processor",
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "video_processor_type": "Gemma4VideoProcessor",
            "feature_extractor_type": "Gemma4AudioFeatureExtractor",
        },
    ),
    "llama4": (
        _special_tokens(
            200080, start="<|image_start|>", end="<|image_end|>", x="<|tile_x_separator|>", y="<|tile_y_separator|>"
        )
        | _special_tokens(200090, image="<|image|>")
        | _special_tokens(200092, patch="<|patch|>"),
        "Llama4Processor",
        {"image_processor_type": "Llama4ImageProcessor"},
    ),
    "mistral3": (
        _special_tokens(10, image="[IMG]") | _special_tokens(12, image_break="[IMG_BREAK]", image_end="[IMG_END]"),
        "PixtralProcessor",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 1540}},
    ),
    "llava": (
        _special_tokens(32000, image="<image>"),
        "LlavaProcessor",
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 336}, "crop_size": 336},
    ),
}


def write_preprocessors(folder, config):
    special_tokens, processor, settings = _MEDIA.get(config["model_type"], ({}, None, {}))
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"], special_tokens)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps({"processor_class": processor, **settings}))
    return folder
