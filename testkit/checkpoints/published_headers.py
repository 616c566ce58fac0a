"""Header-only copies of published checkpoints. Tensor names come from Transformers' classes, never from vLLM.

`python -m testkit.checkpoints.published_headers FOLDER [CHECKPOINT...]` writes them under FOLDER.
"""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from serving.environments.builder import engine_python, external_python
from testkit.checkpoints import configs, formats
from testkit.checkpoints.formats import BLOCK_FP8, COMPRESSED_INT4, MODELOPT_FP8, MODELOPT_NVFP4
from testkit.checkpoints.shards import write_checkpoint

GLM_LAYERS = 78


def saved_by_transformers(*settings):
    python = external_python() or engine_python(stock=True)
    command = [python, "-P", Path(__file__).with_name("transformers_names.py")]
    answer = subprocess.run(command, input=json.dumps(settings), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout)


@cache
def _families():
    # Transformers has no MTP layer, so it builds one more decoder layer, which is the draft's body.
    names = ("gemma", "gemma_draft", "llama", "nemotron", "qwen3_omni", "qwen36")
    settings = {name: getattr(configs, name)() for name in names}
    settings["glm"] = configs.glm(GLM_LAYERS + 1)
    return dict(zip(settings, saved_by_transformers(*settings.values()), strict=True))


def _bf16(family):
    return getattr(configs, family)(), dict(_families()[family])


def unfused(tensors, *, inputs_first):
    """Splits Transformers' stacked experts into three linear layers each, as exporters store them."""
    separate = {}
    for name, (dtype, shape) in tensors.items():
        experts, _, stacked = name.rpartition(".")
        if not experts.endswith(".experts"):
            separate[name] = (dtype, shape)
            continue
        rows, columns = reversed(shape[1:]) if inputs_first else shape[1:]
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for number in range(shape[0]):
            separate |= {f"{experts}.{number}.{part}.weight": (dtype, (rows // len(parts), columns)) for part in parts}
    return separate


def with_fp8_cache(config, tensors):
    """Makes the checkpoint request an FP8 KV cache, which vLLM then uses by default."""
    config["quantization_config"]["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return config, tensors


def glm_bf16():
    config, tensors = _bf16("glm")
    # Transformers upcasts the routers on load. Only their biases are published in F32.
    tensors |= {name: ("BF16", shape) for name, (_, shape) in tensors.items() if name.endswith(".mlp.gate.weight")}
    hidden = config["hidden_size"]
    draft = {"enorm": (hidden,), "hnorm": (hidden,), "shared_head.norm": (hidden,), "eh_proj": (hidden, 2 * hidden)}
    return config, tensors | {f"model.layers.{GLM_LAYERS}.{name}.weight": ("BF16", s) for name, s in draft.items()}


def glm_fp8():
    return BLOCK_FP8.apply(*glm_bf16(), r"(?<!\.eh)(?<!weights)_proj|\.wq_b$|\.wk$", ["lm_head"])


def glm_nvfp4():
    """NVFP4 routed experts. As in the published export, the ignore list names each module of the MTP layer."""
    config, tensors = glm_bf16()
    unquantized = r"model\.layers\.\d+\.(self_attn|mlp\.(shared_experts|gate\b)|mlp(?=\.\w+_proj)|eh_proj|shared_head)"
    modules = {match[0] for name in tensors if (match := re.match(unquantized, name))}
    ignore = ["lm_head", f"model.layers.{GLM_LAYERS}.mlp.experts*", *sorted(f"{module}*" for module in modules)]
    return MODELOPT_NVFP4.apply(config, tensors, rf"layers\.(?!{GLM_LAYERS}\.)\d+\.mlp\.experts\.", ignore)


def gemma_nvfp4():
    config, tensors = _bf16("gemma")
    layers = range(config["text_config"]["num_hidden_layers"])
    kept = [f"model.language_model.layers.{n}.{part}*" for n in layers for part in ("mlp", "router", "self_attn")]
    ignore = ["lm_head", "model.embed_vision*", "model.vision_tower*", *kept]
    return with_fp8_cache(*MODELOPT_NVFP4.apply(config, unfused(tensors, inputs_first=False), r"\.experts\.", ignore))


def llama_modelopt(storage):
    """ModelOpt keeps Llama 4's experts stacked, inputs first, and joins each scale's name on with an underscore."""
    config, tensors = _bf16("llama")
    layers = range(config["text_config"]["num_hidden_layers"])
    kept = [f"language_model.model.layers.{n}.{part}*" for n in layers for part in ("self_attn", "feed_forward.router")]
    ignore = ["language_model.lm_head", "vision_model*", "multi_modal_projector*", *kept]
    config, tensors = storage.apply(config, tensors, r"\.shared_expert\.", ignore)
    for name in [name for name in tensors if ".experts." in name]:
        experts, columns, rows = tensors[name][1]
        for part, (dtype, shape) in storage.tensors(rows, columns).items():
            tensors[name if part == "weight" else f"{name}_{part}"] = (dtype, shape and (experts, *reversed(shape)))
    return config, tensors


def llama_int4():
    config, tensors = _bf16("llama")
    ignore = ["language_model.lm_head", "re:.*self_attn", "re:.*router", "re:vision_model.*", "re:multi_modal_proj.*"]
    return COMPRESSED_INT4.apply(config, unfused(tensors, inputs_first=True), r"feed_forward\..*_proj$", ignore)


def nemotron_modelopt(storage):
    """Attention, and the Mamba layer before each, stay in BF16."""
    config, tensors = _bf16("nemotron")
    pattern = config["hybrid_override_pattern"]
    kept = "|".join(str(n) for n in range(len(pattern)) if "*" in pattern[n : n + 2] and pattern[n] != "E")
    in_bf16 = rf"layers\.({kept})\.mixer\.\w+_proj\.|conv1d\."
    ignore = ["lm_head", *sorted({name.rpartition(".")[0] for name in tensors if re.search(in_bf16, name)})]
    return storage.apply(config, tensors, rf"layers\.(?!({kept})\.)\d+\..*_proj$", ignore)


def qwen3_omni_nvfp4():
    config, tensors = _bf16("qwen3_omni")
    layers = range(config["thinker_config"]["text_config"]["num_hidden_layers"])
    routers = [f"thinker.model.layers.{number}.mlp.gate" for number in layers]
    ignore = ["thinker.lm_head", "thinker.audio_tower*", "thinker.visual*", "talker*", "code2wav*", *routers]
    return MODELOPT_NVFP4.apply(config, tensors, r"^thinker\.model\..*_proj$", ignore)


def qwen35_draft(config, tensors):
    """The MTP layer of Qwen3.5 and 3.6, whose body is like the last decoder layer. Transformers has no class for it."""
    text = config["text_config"]
    last, hidden = f"model.language_model.layers.{text['num_hidden_layers'] - 1}.", text["hidden_size"]
    draft = {name.replace(last, "mtp.layers.0."): entry for name, entry in tensors.items() if name.startswith(last)}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    draft |= {f"mtp.{norm}.weight": ("BF16", (hidden,)) for norm in norms}
    return draft | {"mtp.fc.weight": ("BF16", (hidden, 2 * hidden))}


def qwen36_mixed():
    config, tensors = _bf16("qwen36")
    _, stored = MODELOPT_FP8.apply(config, unfused(tensors, inputs_first=False), formats.QWEN36_FP8)
    _, stored = MODELOPT_NVFP4.apply(config, stored, formats.QWEN36_NVFP4)
    return formats.qwen36_mixed(config), stored | qwen35_draft(config, tensors)


BUILDERS = {
    "Inferact/GLM-5.3-NVFP4": glm_nvfp4,
    "zai-org/GLM-5.3": glm_fp8,
    "zai-org/GLM-5.3-BF16": glm_bf16,
    "nvidia/Gemma-4-26B-A4B-NVFP4": gemma_nvfp4,
    "google/gemma-4-26B-A4B-it-assistant": lambda: _bf16("gemma_draft"),
    "nvidia/Llama-4-Scout-17B-16E-Instruct-NVFP4": lambda: llama_modelopt(MODELOPT_NVFP4),
    "nvidia/Llama-4-Scout-17B-16E-Instruct-FP8": lambda: llama_modelopt(MODELOPT_FP8),
    "RedHatAI/Llama-4-Scout-17B-16E-Instruct-quantized.w4a16": llama_int4,
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": lambda: with_fp8_cache(*nemotron_modelopt(MODELOPT_NVFP4)),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8": lambda: nemotron_modelopt(MODELOPT_FP8),
    "Qwen/Qwen3-Omni-30B-A3B-Instruct": lambda: _bf16("qwen3_omni"),
    "YihongJin/Qwen3-Omni-30B-A3B-Instruct-NVFP4-W4A4-full-thinker-awqclip": qwen3_omni_nvfp4,
    "nvidia/Qwen3.6-35B-A3B-NVFP4": qwen36_mixed,
}


def header_only_copy(checkpoint, root):
    """Returns the folder of the checkpoint's copy under `root`, and writes it on first use."""
    folder = root / checkpoint
    return folder if folder.exists() else write_checkpoint(folder, *BUILDERS[checkpoint]())


if __name__ == "__main__":
    for wanted in sys.argv[2:] or BUILDERS:
        print(header_only_copy(wanted, Path(sys.argv[1])))
