"""NVFP4 checkpoints that a GPU can serve. In an engine's interpreter, `servable_models NAME FOLDER` writes one.

A recipe's name gives a few layers of its family, with random weights. Attention heads, sliding windows and encoders
keep their real sizes, which the kernels are built for. `granite` is a real MoE model, quantized by round-to-nearest.
`servable_models weakened FOLDER GRANITE` copies it with an injected fault.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from testkit.checkpoints import random_models, random_weights
from testkit.checkpoints.formats import MODELOPT_NVFP4, QWEN36_FP8, QWEN36_NVFP4, qwen36_mixed

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEIGHTS = "model.safetensors"
HIDDEN = 512
NARROW = {"hidden_size": HIDDEN, "intermediate_size": 512}
# Keeps each layer's output smaller than the residual, as in a trained model. Otherwise rounding often changes routing.
EMBEDDING_GAIN = 10
THINKER_LAYERS = r"thinker\.model\.(language_model\.)?layers\..*_proj"
FEW_EXPERTS = {"moe_intermediate_size": 256}


def gemma(config):
    layers = {"num_hidden_layers": 4, "layer_types": config["text_config"]["layer_types"][2:6]}
    config["text_config"] |= NARROW | FEW_EXPERTS | layers | {"num_experts": 32, "final_logit_softcapping": 30.0}
    config["vision_config"] |= {"num_hidden_layers": 1}


def llama(config):
    config["text_config"] |= NARROW | {"attention_chunk_size": 1024, "max_position_embeddings": 16384}
    config["vision_config"] |= {"num_hidden_layers": 1, "projector_input_dim": 4096, "projector_output_dim": 4096}


def nemotron(config):
    layers = {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*EM"}
    config |= NARROW | FEW_EXPERTS | layers | {"n_routed_experts": 32, "moe_shared_expert_intermediate_size": 512}
    # By name, as the published export has them: vLLM does not match a wildcard against the parts of a fused layer.
    config["quantization_config"]["ignore"] += [f"backbone.layers.2.mixer.{each}_proj" for each in "qkvo"]


def glm(config):
    config |= NARROW | FEW_EXPERTS | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}


def qwen3_omni(config):
    config["enable_audio_output"] = False
    thinker = config["thinker_config"]
    thinker["text_config"] |= NARROW | FEW_EXPERTS | {"num_experts": 32}
    thinker["vision_config"]["out_hidden_size"] = thinker["audio_config"]["output_dim"] = HIDDEN


def qwen36(config):
    text = config["text_config"]
    text |= FEW_EXPERTS | {"hidden_size": HIDDEN, "num_experts": 32, "shared_expert_intermediate_size": 256}
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
    config["vision_config"] |= {"depth": 1, "out_hidden_size": HIDDEN}
    config |= qwen36_mixed(config)


# The tokenizer writer, the function that shrinks the config, and the layers that the published checkpoint quantizes.
FAMILIES = {
    "gemma-4": (random_models.gemma, gemma, r"\.experts\."),
    "llama-4": (random_models.llama, llama, r"feed_forward.*_proj"),
    "nemotron-3": (random_models.nemotron, nemotron, r"(in|out|up|down)_proj(\.weight)?$"),
    "glm-5.3": (random_models.glm, glm, r"\.mlp\.(experts\.|\w+_proj)"),
    "qwen3-omni": (random_models.qwen3_omni, qwen3_omni, THINKER_LAYERS),
    "qwen3.6": (random_models.qwen36, qwen36, f"{QWEN36_FP8}|{QWEN36_NVFP4}"),
}


def write_family(name, folder):
    write_tokenizer, shrink, layers = FAMILIES[name]
    config = json.loads((write_tokenizer(folder) / "config.json").read_text())
    shrink(config)
    published = {"quantization_config": config.pop("quantization_config")}
    quantize = random_weights.qwen36_mixed if name == "qwen3.6" else random_weights.modelopt_nvfp4
    random_weights.write(folder, config, quantize, layers, EMBEDDING_GAIN)
    (folder / "config.json").write_text(json.dumps(config | published))
    write_stronger(folder, folder / "stronger")


def write_stronger(source, folder):
    """Copies `source` with the first MoE layer's output doubled. Against this copy, `source` has a fault."""
    tensors = load_file(source / WEIGHTS)
    scales = [name for name in tensors if ".experts." in name and "down_proj" in name and name.endswith("scale_2")]
    layer = min(scales).partition(".experts.")[0]
    # Gemma normalizes the MoE output, so scale that norm instead.
    if (norm := f"{layer}.post_feedforward_layernorm.weight") in tensors:
        scales = [norm]
    _copy_settings(source, folder)
    save_file(tensors | {name: 2 * tensors[name] for name in scales if name.startswith(layer)}, folder / WEIGHTS)


def write_weakened(folder, granite):
    """Copies Granite with the MoE output halved in its middle layer, where a fault is hardest to detect."""
    tensors = load_file(granite / WEIGHTS)
    scales = [name for name in tensors if ".layers.12." in name and name.endswith("down_proj.weight_scale_2")]
    _copy_settings(granite, folder)
    save_file(tensors | {name: tensors[name] / 2 for name in scales}, folder / WEIGHTS)


def _copy_settings(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.glob("*.json"):
        if "index" not in file.name:
            shutil.copyfile(file, folder / file.name)


def _fused(matrices):
    """Layers that vLLM fuses share a global scale, so they are quantized as one matrix."""
    whole, _ = random_weights.modelopt_nvfp4(torch.cat(list(matrices.values())).float())
    rows = [len(matrix) for matrix in matrices.values()]
    return {
        f"{layer}.{part}": (tensor.split(rows)[place] if tensor.ndim else tensor).clone()
        for place, layer in enumerate(matrices)
        for part, tensor in whole.items()
    }


def write_granite(folder):
    source = Path(snapshot_download(GRANITE, allow_patterns=["*.json", WEIGHTS]))
    tensors, stored = load_file(source / WEIGHTS), {}
    for name, tensor in tensors.items():
        block, layer, _ = name.rsplit(".", 2)
        if stacked := {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}.get(layer):
            for number, expert in enumerate(tensor):
                names = [f"{block}.experts.{number}.{each}" for each in stacked]
                stored |= _fused(dict(zip(names, expert.chunk(len(names)), strict=True)))
        elif layer in ("q_proj", "o_proj"):
            names = [f"{block}.{each}_proj" for each in ("qkv" if layer == "q_proj" else "o")]
            stored |= _fused({each: tensors[f"{each}.weight"] for each in names})
        elif layer not in ("k_proj", "v_proj"):
            stored[name] = tensor
    _copy_settings(source, folder)
    save_file(stored, folder / WEIGHTS)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(MODELOPT_NVFP4.apply(config, {}, "", ["lm_head"])[0]))


if __name__ == "__main__":
    chosen, target = sys.argv[1], Path(sys.argv[2])
    writers = {"granite": write_granite, "weakened": write_weakened}
    writers.get(chosen, partial(write_family, chosen))(target, *map(Path, sys.argv[3:]))
