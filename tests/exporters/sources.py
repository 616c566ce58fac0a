"""A tiny BF16 checkpoint of each family, for the real tools to export. Needs the exporters' interpreter."""

import json

import torch
from safetensors.torch import load_file, save_file

from testkit.checkpoints import configs, random_models, random_weights, servable_models

WEIGHTS = "model.safetensors"


def settings_of(family):
    config = getattr(random_weights, family)()
    if family == "llama":
        # vLLM needs whole KV cache blocks in a chunk.
        config["text_config"]["attention_chunk_size"] = 256
    if family == "glm":
        # The last layer becomes the MTP layer, which has an indexer of its own.
        config["indexer_types"][-1] = "full"
    if family == "qwen3_omni":
        # The speech stages have experts too, which must stay in BF16.
        talker = config["talker_config"] | {"thinker_hidden_size": random_weights.HIDDEN, "accept_hidden_layer": 1}
        narrow = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
        narrow |= {"num_attention_heads": 2, "num_key_value_heads": 2}
        talker["text_config"] |= narrow | {"num_experts": 8}
        talker["code_predictor_config"] |= narrow
        config |= {
            "enable_audio_output": True,
            "talker_config": talker,
            "code2wav_config": narrow | {"decoder_dim": 64},
        }
    return config


def write_source(family, folder, *, with_processor=False):
    """A processor needs the family's special tokens, and so its whole vocabulary."""
    config = settings_of(family)
    if with_processor and family in ("gemma", "llama", "qwen3_omni"):
        full_size = json.loads((getattr(random_models, family)(folder) / "config.json").read_text())
        ours, theirs = (each.get("thinker_config", each)["text_config"] for each in (config, full_size))
        ours["vocab_size"] = theirs["vocab_size"]
    else:
        random_models.write_chatml(folder, {"vocab_size": random_weights.VOCABULARY})
    (_write_with_mtp_layer if family == "glm" else random_weights.write)(folder, config)
    return folder


def _write_with_mtp_layer(folder, config):
    """Transformers has no MTP layer, so the last decoder layer becomes its body."""
    random_weights.write(folder, config)
    last, hidden = config["num_hidden_layers"] - 1, config["hidden_size"]
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)) | {"eh_proj": (hidden, 2 * hidden)}
    own = {f"model.layers.{last}.{name}.weight": torch.randn(shape).bfloat16() for name, shape in own.items()}
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(tensors | own, folder / WEIGHTS)
    layers = {"num_hidden_layers": last, "num_nextn_predict_layers": 1, "indexer_types": config["indexer_types"][:last]}
    (folder / "config.json").write_text(json.dumps(config | layers))


def write_servable(folder):
    """A Nemotron-3 whose heads have the real sizes, for which the GPU's kernels are built."""
    config = (
        configs.nemotron()
        | servable_models.NARROW
        | servable_models.FEW_EXPERTS
        | {"vocab_size": random_weights.VOCABULARY}
    )
    config |= {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*EM", "mamba_num_heads": 16, "n_groups": 2}
    config |= {"n_routed_experts": 32, "moe_shared_expert_intermediate_size": 512}
    random_weights.write(
        random_models.write_chatml(folder, config), config, embedding_gain=servable_models.EMBEDDING_GAIN
    )
    return folder
