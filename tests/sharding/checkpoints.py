"""The configs and tensor headers of small checkpoints. `in_engine/checkpoint.py` generates their values.

Head counts, and widths that are no multiple of 128, are the real ones, since they decide the padding and where a split
cuts a scale block. Other widths keep their remainder at eight ranks of 128 channels.
"""

import copy
import re
from functools import cache
from unittest import mock

from testkit.checkpoints import configs, formats, published_headers

HIDDEN, CONTEXT, EXPERTS = 256, 256, 8
# Not a multiple of 8 x 64, so the last rank's part of the embedding is padded.
SMALL = {"hidden_size": HIDDEN, "vocab_size": 1000, "max_position_embeddings": CONTEXT}
GLM_LAYERS = 2


def _glm(layers=GLM_LAYERS):
    """A dense layer with an indexer, and a layer of experts without. The MTP layer has both experts and an indexer."""
    indexers = {"index_skip_topk_offset": 1, "index_topk_freq": 2}
    indexers["indexer_types"] = ["shared" if layer % 2 else "full" for layer in range(layers)]
    widths = {"intermediate_size": 1024, "moe_intermediate_size": 1024, "q_lora_rank": 128}
    return _REAL["glm"](layers) | SMALL | indexers | widths | {"n_routed_experts": 16, "first_k_dense_replace": 1}


def _gemma():
    config = _REAL["gemma"]()
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config["text_config"] |= {"num_experts": EXPERTS, "top_k_experts": 2}
    config["vision_config"] |= {"num_hidden_layers": 1, "hidden_size": 64, "position_embedding_size": 16}
    return config


def _gemma_draft():
    config = _REAL["gemma_draft"]() | {"backbone_hidden_size": HIDDEN}
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config["text_config"] |= {"hidden_size": 128, "intermediate_size": 1024, "num_kv_shared_layers": 2}
    return config


def _llama():
    config = _REAL["llama"]()
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 128}
    config["text_config"] |= {"intermediate_size": 1024, "num_local_experts": EXPERTS}
    config["vision_config"] |= {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 512, "image_size": 56}
    config["vision_config"] |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 128)
    return config


def _nemotron():
    """The real hidden size, too, is an odd multiple of 128."""
    layers = {"num_hidden_layers": 4, "hybrid_override_pattern": "MEM*"}
    return _REAL["nemotron"]() | SMALL | layers | {"hidden_size": 384, "n_routed_experts": EXPERTS}


def _qwen3_omni():
    config = _REAL["qwen3_omni"]()
    thinker = config["thinker_config"]
    thinker["model_type"] = "qwen3_omni_moe_thinker"
    thinker["text_config"] |= SMALL | {"num_hidden_layers": 2, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    thinker["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": [0], "out_hidden_size": HIDDEN}
    thinker["vision_config"] |= {"hidden_size": 128, "intermediate_size": 128}
    thinker["audio_config"] |= {"encoder_layers": 1, "d_model": 160, "encoder_ffn_dim": 128, "output_dim": HIDDEN}
    thinker["audio_config"] |= {"downsample_hidden_size": 8}
    talker, narrow = config["talker_config"], {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    talker["thinker_hidden_size"] = HIDDEN
    talker["text_config"] |= narrow | {"num_experts": EXPERTS, "max_position_embeddings": CONTEXT}
    talker["code_predictor_config"] |= narrow
    config["code2wav_config"] |= narrow | {"decoder_dim": 32, "codebook_size": 64}
    return config


def _qwen36():
    config = _REAL["qwen36"]()
    config["text_config"] |= SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config["text_config"] |= {"num_experts": EXPERTS, "num_experts_per_tok": 2}
    config["vision_config"] |= {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "out_hidden_size": HIDDEN}
    return config


FAMILIES = {
    "glm": _glm,
    "gemma": _gemma,
    "gemma_draft": _gemma_draft,
    "llama": _llama,
    "nemotron": _nemotron,
    "qwen3_omni": _qwen3_omni,
    "qwen36": _qwen36,
}
_REAL = {family: getattr(configs, family) for family in FAMILIES}
# The layers that an exporter quantizes, where no published checkpoint says.
_PROJECTIONS = r"^(?!.*(vision|visual|audio|talker|code2wav|indexer)).*layers\.\d+\..*(?<!\beh)_proj(_with_mqa)?$"


def _with_small_configs(build):
    """What one of `published`'s builders makes of the small configs."""
    with (
        mock.patch.multiple(configs, **FAMILIES),
        mock.patch.multiple(published_headers, GLM_LAYERS=GLM_LAYERS, _families=_families),
    ):
        return build()


_families = cache(published_headers._families.__wrapped__)


def _in_format(family, storage):
    """Every projection of the language model is quantized."""
    config, tensors = published_headers.glm_bf16() if family == "glm" else published_headers._bf16(family)
    if storage == "bf16":
        return config, tensors
    stored = getattr(formats, storage.upper())
    stacked = {}
    if family == "llama" and storage.startswith("modelopt"):
        stacked = {
            name: entry for name, entry in published_headers.llama_modelopt(stored)[1].items() if ".experts." in name
        }
        tensors = {name: entry for name, entry in tensors.items() if ".experts." not in name}
    tensors = published_headers.unfused(tensors, inputs_first=family == "llama")
    layers = [name.removesuffix(".weight") for name, (_, shape) in tensors.items() if len(shape) == 2]
    ignore = ["lm_head", *(layer for layer in layers if not re.search(_PROJECTIONS, layer))]
    config, tensors = stored.apply(config, tensors, _PROJECTIONS, ignore)
    return config, tensors | stacked


def _with_kv_cache_scales(config, tensors):
    """ModelOpt stores them with the projections, and compressed-tensors with the attention layer."""
    quantization = config.get("quantization_config", {})
    names = {"modelopt": "{0}.{1}_proj.{1}_scale", "compressed-tensors": "{0}.{1}_scale"}
    if name := names.get(quantization.get("quant_method")):
        quantization["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
        quantization["kv_cache_scheme"]["symmetric"] = True
        uncalibrated = rf"vision|audio|talker|code2wav|^model\.layers\.{GLM_LAYERS}\."
        found = (re.match(rf"(?!.*({uncalibrated}))(.*)\.(v|kv_b)_proj\.", each) for each in tensors)
        tensors |= {name.format(match[2], part): formats.SCALAR for match in found if match for part in "kv"}
    return config, tensors


def small_checkpoint(name):
    """`name` is a published checkpoint's, or FAMILY:FORMAT with `bf16` or a format of `formats.py` in lower case."""
    family, _, storage = name.partition(":")
    build = (lambda: _in_format(family, storage)) if storage else published_headers.BUILDERS[name]
    return _with_kv_cache_scales(*copy.deepcopy(_with_small_configs(build)))
