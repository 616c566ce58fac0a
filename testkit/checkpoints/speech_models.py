"""Qwen3-Omni with all three stages and random weights. In an engine's interpreter, run `speech_models SIZE FOLDER`.

`tiny` is BF16, for the CPU. `speech` has a small NVFP4 thinker and full-size speech stages. `full` is all full-size.
Each repeats its first layers, which is much quicker than drawing them all. The talker never ends its speech.
`speech_models STAGE FOLDER SOURCE` copies SOURCE with a fault in that stage.
"""

import copy
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testkit.checkpoints import configs, random_models, random_weights, servable_models
from testkit.layers import speech as speech_layers

WEIGHTS, SPEECH = servable_models.WEIGHTS, "speech.safetensors"
# Each stack of layers: its tensors' prefix, and the setting that gives its depth.
STACKS = {
    "thinker.model.layers": ("thinker_config", "text_config", "num_hidden_layers"),
    "thinker.visual.blocks": ("thinker_config", "vision_config", "depth"),
    "thinker.audio_tower.layers": ("thinker_config", "audio_config", "encoder_layers"),
    "talker.model.layers": ("talker_config", "text_config", "num_hidden_layers"),
}
# The tensor that each fault scales, and by how much.
FAULTS = {
    "talker": ("talker.model.layers.0.mlp.shared_expert.down_proj.weight", 0.5),
    "predictor": ("talker.code_predictor.model.layers.1.mlp.down_proj.weight", 0.5),
    "code2wav": ("code2wav.decoder.2.block.3.conv2.conv.weight", 0.5),
}


def tiny(config):
    thinker, talker = config["thinker_config"], config["talker_config"]
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 128}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    thinker["text_config"] |= heads | experts | {"hidden_size": 64}
    thinker["vision_config"] |= {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64, "num_heads": 2}
    thinker["audio_config"] |= {"d_model": 40, "encoder_ffn_dim": 64, "downsample_hidden_size": 8, "output_dim": 64}
    talker["thinker_hidden_size"] = 64
    talker["text_config"] |= heads | experts | {"hidden_size": 256, "shared_expert_intermediate_size": 128}
    talker["code_predictor_config"] |= speech_layers.TINY_PREDICTOR
    config["code2wav_config"] |= speech_layers.TINY_CODE2WAV
    return {"thinker.model.layers": 3, "talker.model.layers": 2}


def speech(config):
    servable_models.qwen3_omni(config)
    config["enable_audio_output"] = True
    config["talker_config"]["thinker_hidden_size"] = servable_models.HIDDEN
    return {"thinker.model.layers": 4, "talker.model.layers": 20}


def full(config):
    config["talker_config"]["accept_hidden_layer"] = configs.qwen3_omni()["talker_config"]["accept_hidden_layer"]
    return dict(zip(STACKS, (48, 27, 32, 20), strict=True))


def _with_depths(config, depths):
    config = copy.deepcopy(config)
    for prefix, depth in depths.items():
        stage, part, setting = STACKS[prefix]
        config[stage][part][setting] = depth
    return config


def _rescale(name, tensor):
    """Keeps hidden states from becoming alike, and makes the talker's attention and its distributions peaked."""
    if name.startswith("talker.") and "embedding" in name:
        return tensor * tensor.shape[1] ** 0.5 / 16
    if name.startswith("talker.") and ("head" in name or ".q_norm" in name):
        return tensor * 2
    if name.startswith("thinker.model.") and name.endswith(("o_proj.weight", "o_proj.weight_scale_2")):
        return tensor / 4 if tensor.is_floating_point() else tensor
    return speech_layers.code2wav_tensor(name, tensor) if name.startswith("code2wav.") else tensor


def _rolled(tensor, rows):
    return torch.cat([tensor[rows:], tensor[:rows]]) if tensor.ndim else tensor


def write(size, folder):
    config = json.loads((random_models.qwen3_omni(folder) / "config.json").read_text())
    depths = {"tiny": tiny, "speech": speech, "full": full}[size](config)
    drawn = {prefix: 3 if "visual" in prefix else 1 for prefix in depths}
    quantize = None if size == "tiny" else random_weights.modelopt_nvfp4
    published = config.pop("quantization_config")
    random_weights.write(folder, _with_depths(config, drawn), quantize, servable_models.THINKER_LAYERS, 10)
    config = _with_depths(config, depths) | ({"quantization_config": published} if quantize else {})
    (folder / "config.json").write_text(json.dumps(config))

    tensors = {name: _rescale(name, tensor).clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    tensors["talker.codec_head.weight"][config["talker_config"]["codec_eos_token_id"]] = 0
    for prefix, depth in depths.items():
        first = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.0.")}
        for number in range(drawn[prefix], depth):
            # Rolled, so that the layers route differently, and their updates do not add up in one direction.
            layer = {name.replace(".0.", f".{number}.", 1): _rolled(each, number) for name, each in first.items()}
            save_file(layer, folder / f"{prefix}.{number}.safetensors")
    save_file({name: tensors.pop(name) for name in [*tensors] if not name.startswith("thinker.")}, folder / SPEECH)
    save_file(tensors, folder / WEIGHTS)


def write_with_fault(stage, folder, source):
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file() and file.name != SPEECH:
            (folder / file.name).symlink_to(file)
    tensors, (name, factor) = load_file(source / SPEECH), FAULTS[stage]
    save_file(tensors | {name: tensors[name] * factor}, folder / SPEECH)


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    (write_with_fault if name in FAULTS else write)(name, *map(Path, folders))
