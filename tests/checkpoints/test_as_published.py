"""Compares the fixtures with copies of the published configs, from ../shared/checkpoints or PUBLISHED_CONFIGS."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from testkit.checkpoints import configs, formats, published_headers

COPIES = Path(os.environ.get("PUBLISHED_CONFIGS") or Path(__file__).parents[3] / "shared" / "checkpoints")
needs_copies = pytest.mark.skipif(not COPIES.exists(), reason="needs copies of the published configs")

SOURCES = {
    "gemma": "nvidia--Gemma-4-26B-A4B-NVFP4",
    "llama": "meta-llama--Llama-4-Scout-17B-16E-Instruct",
    "glm": "nvidia--GLM-5.3-NVFP4",
    "nemotron": "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
    "qwen3_omni": "Qwen--Qwen3-Omni-30B-A3B-Instruct",
    "qwen36": "nvidia--Qwen3.6-35B-A3B-NVFP4",
}
# The copy of Scout's config has Llama 3.1's RoPE factors, which other copies do not.
CORRECTIONS = {"llama": {"text_config.rope_parameters.factor": 16.0, "text_config.rope_parameters.high_freq_factor": 1}}
# Settings that the fixtures leave out: the tokenizer's, and those that neither vLLM nor Transformers reads.
LEFT_OUT = re.compile(
    r"(^|\.)(quantization_config|auto_map|(bos|eos|pad)_token_id|_attn_implementation_autoset|for_llm_compressor)\b"
    r"|_config\.dtype$|^(ep_size|pretraining_tp|norm_eps|partial_rotary_factor|rope_theta)$|rope_parameters\.type$"
    r"|vision_config\.(global_head_dim|vision_feature_layer|in_chans|spatial_patch_size|tie_word_embeddings)$"
    r"|^(thinker|talker)_config\..*(use_sliding_window|use_qk_norm|output_router_logits|tie_word_embeddings)$"
    r"|\.(add_cross_attention|is_decoder|tf_legacy_loss|tie_encoder_decoder|torchscript|use_bfloat16)$"
    r"|^code2wav_config\.(codebook_dim|\w*semantic\w+|vector_quantization\w+)$"
)
WITH_DEFAULTS = """import json, sys, transformers
read = [transformers.CONFIG_MAPPING[each["model_type"]].from_dict(each) for each in json.load(sys.stdin)]
print(json.dumps([config.to_dict() for config in read]))"""


def copy_of(folder, file="config.json"):
    return json.loads((COPIES / folder / file).read_text())


def flat(settings, prefix=""):
    found = {}
    for key, value in settings.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


@needs_copies
@pytest.mark.slow
def test_configs_differ_in_no_setting_that_is_read(stock_python):
    both = [each for name, source in SOURCES.items() for each in (getattr(configs, name)(), copy_of(source))]
    output = subprocess.check_output([stock_python, "-c", WITH_DEFAULTS], input=json.dumps(both), text=True)
    read, differences = map(flat, json.loads(output)), {}
    for name in SOURCES:
        ours, theirs = next(read), next(read) | CORRECTIONS.get(name, {})
        for key in ours.keys() | theirs.keys():
            if ours.get(key) != theirs.get(key) and not LEFT_OUT.search(key):
                differences[name, key] = (ours.get(key), theirs.get(key))
    assert differences == {}


@needs_copies
@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["nvidia/Gemma-4-26B-A4B-NVFP4", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4"])
def test_the_same_layers_and_kv_cache_are_quantized(checkpoint):
    ours = published_headers.BUILDERS[checkpoint]()[0]["quantization_config"]
    theirs = copy_of(checkpoint.replace("/", "--"), "hf_quant_config.json")["quantization"]
    assert sorted(ours["ignore"]) == sorted(theirs["exclude_modules"])
    assert (ours["quant_algo"], ours["group_size"]) == (theirs["quant_algo"], theirs["group_size"])
    assert f"FP{ours['kv_cache_scheme']['num_bits']}" == theirs["kv_cache_quant_algo"]


@needs_copies
def test_qwen36_has_the_published_mix_of_formats():
    ours, theirs = formats.qwen36_mixed(configs.qwen36()), copy_of(SOURCES["qwen36"])
    assert ours["quantization_config"] == theirs["quantization_config"] | {"producer": {"name": "modelopt"}}


@pytest.mark.slow
def test_only_the_bias_of_glms_routers_is_f32():
    _, tensors = published_headers.glm_bf16()
    assert {name.split(".", 3)[3] for name, (dtype, _) in tensors.items() if dtype != "BF16"} == {
        "mlp.gate.e_score_correction_bias"
    }
