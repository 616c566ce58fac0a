"""Popular architectures that no recipe uses, with a published model's widths and a few of its layers.

Omitted settings have Transformers' defaults. Tensor names come from Transformers' classes, never from vLLM.
"""

import copy
import re
from functools import cache

from testkit.checkpoints import configs
from testkit.checkpoints.configs import decoder, family
from testkit.checkpoints.published_headers import qwen35_draft, saved_by_transformers, unfused

LAYERS = 4
_NEVER_QUANTIZED = (
    r"lm_head|embed|vis(ion|ual)|projector|\.gate$|router|shared_expert_gate|in_proj_(a|b|ba)$|weights_proj|\.mamba\."
)
_MROPE = {"rope_type": "default", "rope_theta": 1e6}


def _text(hidden, heads, kv_heads, head_dim, width, vocabulary, context=32768, **settings):
    sizes = {"intermediate_size": width, "vocab_size": vocabulary, "max_position_embeddings": context}
    return decoder(LAYERS, hidden, heads, kv_heads, head_dim, **{"tie_word_embeddings": False} | sizes | settings)


def _mla(hidden, heads, width, vocabulary, q_rank, **settings):
    """A config with DeepSeek's MLA and routing."""
    ranks = {"q_lora_rank": q_rank, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    routing = {"first_k_dense_replace": 1, "moe_layer_freq": 1, "n_shared_experts": 1, "norm_topk_prob": True}
    return _text(hidden, heads, heads, 64, width, vocabulary, **ranks | routing | {"v_head_dim": 128} | settings)


def _experts(count_key, count, top_k, width=None):
    return {count_key: count, "num_experts_per_tok": top_k} | ({"moe_intermediate_size": width} if width else {})


def _vision_language(architecture, model_type, text, vision, **settings):
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return family(architecture, model_type, text_config=text, vision_config=vision, **tied | settings)


def _qwen_vision(hidden, **settings):
    return {"depth": 2, "hidden_size": 1152, "num_heads": 16, "out_hidden_size": hidden, **settings}


def _qwen_rope(*sections, **settings):
    return {"rope_parameters": _MROPE | {"mrope_section": list(sections), **settings}}


def _gemma4():
    config = configs.gemma()
    text = config["text_config"]
    text |= {"num_hidden_layers": 6, "layer_types": text["layer_types"][:6], "max_position_embeddings": 32768}
    config["vision_config"]["num_hidden_layers"] = 2
    return config


def _llama4():
    config = configs.llama()
    config["text_config"] |= {"num_hidden_layers": LAYERS, "max_position_embeddings": 32768}
    config["vision_config"]["num_hidden_layers"] = 2
    return config


_DEEPSEEK_V3 = _mla(7168, 128, 18432, 129280, 1536, **_experts("n_routed_experts", 64, 8, 2048))
_DEEPSEEK_V3 |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_group": 8, "topk_group": 4}
_GATED_DELTA = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_value_heads": 32}
_QWEN35_ROPE = _qwen_rope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_VL_ROPE = _qwen_rope(24, 20, 20, mrope_interleaved=True)
_QWEN3_8B = _text(4096, 32, 8, 128, 12288, 151936)
_QWEN3_30B = _text(2048, 32, 4, 128, 6144, 151936, **_experts("num_experts", 128, 8, 768), norm_topk_prob=True)
_SIGLIP = {"num_hidden_layers": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_CLIP = {"num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}

DENSE = {
    "llama": family("LlamaForCausalLM", "llama", **_text(4096, 32, 8, 128, 14336, 128256)),
    "mistral": family("MistralForCausalLM", "mistral", **_text(4096, 32, 8, 128, 14336, 32768)),
    "qwen2": family("Qwen2ForCausalLM", "qwen2", **_text(3584, 28, 4, 128, 18944, 152064)),
    "qwen3": family("Qwen3ForCausalLM", "qwen3", **_QWEN3_8B),
    "gemma2": family(
        "Gemma2ForCausalLM", "gemma2", **_text(3584, 16, 8, 256, 14336, 256000, 8192, tie_word_embeddings=True)
    ),
    "phi3": family("Phi3ForCausalLM", "phi3", **_text(5120, 40, 10, 128, 17920, 100352, 4096)),
    "granite": family(
        "GraniteForCausalLM", "granite", **_text(4096, 32, 8, 128, 12800, 49159, tie_word_embeddings=True)
    ),
    "olmo3": family("Olmo3ForCausalLM", "olmo3", **_text(4096, 32, 32, 128, 11008, 100278)),
    "glm4": family("Glm4ForCausalLM", "glm4", **_text(4096, 32, 2, 128, 13696, 151552)),
    "cohere2": family(
        "Cohere2ForCausalLM", "cohere2", **_text(4096, 32, 8, 128, 14336, 256000, tie_word_embeddings=True)
    ),
}
EXPERT = {
    "mixtral": family("MixtralForCausalLM", "mixtral", **_text(4096, 32, 8, 128, 14336, 32000)),
    "qwen2-moe": family("Qwen2MoeForCausalLM", "qwen2_moe", **_text(2048, 16, 16, 128, 5632, 151936)),
    "qwen3-moe": family("Qwen3MoeForCausalLM", "qwen3_moe", **_QWEN3_30B),
    "deepseek-v2": family(
        "DeepseekV2ForCausalLM",
        "deepseek_v2",
        **_mla(2048, 16, 10944, 102400, None, **_experts("n_routed_experts", 64, 6, 1408)),
        n_group=1,
        topk_group=1,
    ),
    "deepseek-v3": family("DeepseekV3ForCausalLM", "deepseek_v3", **_DEEPSEEK_V3),
    "deepseek-v3.2": family(
        "DeepseekV32ForCausalLM", "deepseek_v32", **_DEEPSEEK_V3, index_topk=2048, index_n_heads=64, index_head_dim=128
    ),
    "glm4-moe": family(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        **_text(5120, 96, 8, 128, 12288, 151552, **_experts("n_routed_experts", 64, 8, 1536)),
    ),
    "gpt-oss": family(
        "GptOssForCausalLM",
        "gpt_oss",
        **_text(2880, 64, 8, 64, 2880, 201088, 131072, **_experts("num_local_experts", 32, 4)),
        swiglu_limit=7.0,
    ),
    "minimax-m2": family(
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        **_text(3072, 48, 8, 128, 1536, 200064, **_experts("num_local_experts", 64, 8)),
        rotary_dim=64,
        scoring_func="sigmoid",
        use_routing_bias=True,
    ),
    "olmoe": family("OlmoeForCausalLM", "olmoe", **_text(2048, 16, 16, 128, 1024, 50304, 4096)),
    "granite-moe": family(
        "GraniteMoeForCausalLM",
        "granitemoe",
        **_text(1536, 24, 8, 64, 512, 49155, tie_word_embeddings=True, **_experts("num_local_experts", 40, 8)),
    ),
}
HYBRID = {
    "qwen3-next": family(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        **_text(2048, 16, 2, 256, 5120, 151936, **_experts("num_experts", 128, 10, 512), **_GATED_DELTA),
    ),
    "nemotron-h": configs.nemotron() | {"num_hidden_layers": 7, "hybrid_override_pattern": "MEMEM*E"},
    "granite-hybrid": family(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        **_text(1536, 12, 4, 128, 512, 100352, tie_word_embeddings=True, **_experts("num_local_experts", 64, 6)),
        layer_types=["mamba", "mamba", "attention", "mamba"],
        position_embedding_type="nope",
        mamba_n_heads=48,
        mamba_d_state=128,
    ),
    "falcon-h1": family(
        "FalconH1ForCausalLM", "falcon_h1", **_text(3072, 12, 2, 128, 12288, 130048, mamba_d_ssm=3072, mamba_n_heads=24)
    ),
    "lfm2": family(
        "Lfm2ForCausalLM",
        "lfm2",
        **_text(2048, 32, 8, 64, 12288, 65536, tie_word_embeddings=True),
        layer_types=["conv", "conv", "full_attention", "conv"],
        block_dim=2048,
        conv_dim=2048,
    ),
}
MULTIMODAL = {
    "qwen2.5-vl": _vision_language(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        _text(3584, 28, 4, 128, 18944, 152064, **_qwen_rope(16, 24, 24)),
        _qwen_vision(3584, hidden_size=1280, fullatt_block_indexes=[1]),
    ),
    "qwen3-vl": _vision_language(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        _QWEN3_8B | _QWEN3_VL_ROPE,
        _qwen_vision(4096, deepstack_visual_indexes=[0]),
    ),
    "qwen3-vl-moe": _vision_language(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        _QWEN3_30B | _QWEN3_VL_ROPE,
        _qwen_vision(2048, deepstack_visual_indexes=[0]),
    ),
    "qwen3.5": _vision_language(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        _text(4096, 16, 4, 256, 12288, 248320, **_GATED_DELTA, **_QWEN35_ROPE),
        _qwen_vision(4096, deepstack_visual_indexes=[]),
    ),
    "qwen3.5-moe": _vision_language(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        _text(2048, 16, 2, 256, 5120, 248320, **_experts("num_experts", 128, 8, 512), **_GATED_DELTA, **_QWEN35_ROPE)
        | {"mtp_num_hidden_layers": 1},
        _qwen_vision(2048, deepstack_visual_indexes=[]),
    ),
    "gemma3": _vision_language(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        _text(3840, 16, 8, 256, 15360, 262208, tie_word_embeddings=True, sliding_window_pattern=2),
        _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    ),
    "gemma4": _gemma4(),
    "llama4": _llama4(),
    "mistral3": _vision_language(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        _text(5120, 32, 8, 128, 32768, 131072, model_type="mistral"),
        _CLIP | {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "head_dim": 64},
    ),
    "llava": _vision_language(
        "LlavaForConditionalGeneration",
        "llava",
        _text(4096, 32, 32, 128, 11008, 32064, 4096, model_type="llama"),
        _CLIP | {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
    ),
}
ARCHITECTURES = DENSE | EXPERT | HYBRID | MULTIMODAL


_SMALL = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
_SMALL |= {"intermediate_size": 1024, "moe_intermediate_size": 256, "num_experts": 8, "vocab_size": 2048}
# Variants small enough to write with real weights and serve.
for _name in ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "mixtral", "qwen3-moe"):
    _config = ARCHITECTURES[_name]
    ARCHITECTURES[f"small {_name}"] = _config | {key: size for key, size in _SMALL.items() if key in _config}
ARCHITECTURES["small phi3"] |= {"pad_token_id": 0, "eos_token_id": 2}


@cache
def _saved():
    return dict(zip(ARCHITECTURES, saved_by_transformers(*ARCHITECTURES.values()), strict=True))


def in_bf16(name):
    # The published CLIP and SigLIP towers have a level in their names that Transformers has since dropped.
    tower = "vision_tower.vision_model." if name in ("gemma3", "llava") else "vision_tower."
    tensors = {tensor.replace("vision_tower.", tower): entry for tensor, entry in _saved()[name].items()}
    if name == "qwen3-vl-moe":
        # Published with the input dimension first. Transformers transposes these on load, but not on save.
        tensors |= {n: (dtype, (s[0], s[2], s[1])) for n, (dtype, s) in tensors.items() if ".experts." in n}
    return copy.deepcopy(ARCHITECTURES[name]), tensors


def exported(name, storage, kept=None):
    """Quantizes the language model's projections and lists the other layers by name, as exporters do.

    Layers that match `kept` also stay in BF16.
    """
    config, tensors = in_bf16(name)
    if name == "gpt-oss":
        return _in_openais_mxfp4(config, tensors)
    tensors = unfused(tensors, inputs_first=name in ("llama4", "qwen3-vl-moe"))
    unquantized = "|".join(filter(None, [_NEVER_QUANTIZED, kept]))
    linear = [
        n.removesuffix(".weight") for n, (_, shape) in tensors.items() if n.endswith(".weight") and len(shape) == 2
    ]
    ignore = [layer for layer in linear if re.search(unquantized, layer) and "embed_tokens" not in layer]
    return storage.apply(config, tensors, f"^(?!.*({unquantized}))", dict.fromkeys(["lm_head", *ignore]))


def _in_openais_mxfp4(config, tensors):
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, columns, rows = tensors.pop(name)[1]
        blocks = (experts, rows, columns // 32)
        tensors |= {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return config | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}, tensors


def with_draft(config, tensors):
    """Adds a BF16 MTP layer to Qwen3.5, as Qwen publishes it."""
    unquantized = in_bf16(config["model_type"].replace("3_5", "3.5").replace("_", "-"))[1]
    return config, tensors | qwen35_draft(config, unquantized)
