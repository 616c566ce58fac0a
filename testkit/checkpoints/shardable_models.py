"""Checkpoints that eight ranks can serve. In an engine's interpreter, `shardable_models RECIPE FOLDER` writes one.

Each has a few layers of random weights in its recipe's format. Attention heads keep their real number and size. So do
Gemma-4's experts and MLP, whose shards do not align with kernel tiles. The vocabulary is small, because every rank
gathers the logits.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testkit.checkpoints import configs, random_models, random_weights
from testkit.checkpoints.servable_models import EMBEDDING_GAIN, FAMILIES, HIDDEN, WEIGHTS

VOCABULARY = 2048
# With six, an even pipeline starts its second stage on a layer that has no indexer, and the MTP layer has one.
GLM_LAYERS = 6


def _small_config(name, folder):
    """Writes the family's tokenizer with its special tokens renumbered to fit. Returns the config and the new ids."""
    write_tokenizer, shrink, _ = FAMILIES[name]
    config = json.loads((write_tokenizer(folder) / "config.json").read_text())
    shrink(config)
    config.get("text_config", config)["vocab_size"] = VOCABULARY
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    high = [token for token in tokenizer["added_tokens"] if token["id"] >= VOCABULARY]
    first, moved = VOCABULARY - len(high), {}
    vocabulary = {text: number for text, number in tokenizer["model"]["vocab"].items() if number < first}
    for number, token in enumerate(high, start=first):
        moved[token["content"]] = token["id"] = number
    tokenizer["model"]["vocab"] = vocabulary | moved
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config, moved


def _write(folder, config, quantize, layers):
    """ModelOpt's exports keep the published ignore list, with its wildcards."""
    published = config.pop("quantization_config")["ignore"]
    random_weights.write(folder, config, quantize, layers, EMBEDDING_GAIN)
    written = json.loads((folder / "config.json").read_text())
    if quantize in (random_weights.modelopt_nvfp4, random_weights.modelopt_fp8):
        written["quantization_config"]["ignore"] = published
    (folder / "config.json").write_text(json.dumps(written))
    return written


def gemma(folder, quantize):
    config, moved = _small_config("gemma-4", folder)
    real = configs.gemma()["text_config"]
    config["text_config"] |= {name: real[name] for name in ("moe_intermediate_size", "intermediate_size")}
    special_tokens = {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>"}
    special_tokens |= {medium: f"<|{medium}|>" for medium in ("image", "audio", "video")}
    config |= {f"{name}_token_id": moved[text] for name, text in special_tokens.items()} | {
        "eoa_token_index": moved["<audio|>"]
    }
    _write(folder, config, quantize, FAMILIES["gemma-4"][2])


def llama(folder, quantize):
    config, moved = _small_config("llama-4", folder)
    config["text_config"]["intermediate_size"] = 1024
    config["text_config"] |= {"bos_token_id": moved["<|begin_of_text|>"], "eos_token_id": moved["<|eot|>"]}
    config["text_config"]["pad_token_id"] = None
    special_tokens = {"boi": "<|image_start|>", "eoi": "<|image_end|>", "image": "<|patch|>"}
    config |= {f"{name}_token_index": moved[text] for name, text in special_tokens.items()}
    _write(folder, config, quantize, FAMILIES["llama-4"][2])


def glm(folder, quantize):
    """Transformers has no MTP layer, so one more decoder layer is written, and becomes the draft's body."""
    config, _ = _small_config("glm-5.3", folder)
    depth = {name: configs.glm(GLM_LAYERS + 1)[name] for name in ("num_hidden_layers", "indexer_types")}
    config |= depth | {"pad_token_id": None, "eos_token_id": None}
    if quantize is random_weights.block_fp8:
        # One block of scales for each of eight ranks.
        config |= {"intermediate_size": 1024, "moe_intermediate_size": 1024, "n_routed_experts": 16}
        layers = r"(?<!weights)_proj|\.wq_b\.|\.wk\."
    else:
        layers = rf"layers\.(?!{GLM_LAYERS}\.)\d+\.mlp\.experts\."
        kept = ("*.self_attn*", "*.shared_experts*", "*.mlp.gate", "model.layers.0.*", f"model.layers.{GLM_LAYERS}.*")
        config = random_models.nvfp4(config, *kept)
    config = _write(folder, config, quantize, layers)
    config |= {"num_hidden_layers": GLM_LAYERS, "indexer_types": config["indexer_types"][:GLM_LAYERS]}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    tensors = load_file(folder / WEIGHTS)
    if quantize is random_weights.block_fp8:
        # One format keeps its random routers.
        tensors = _with_draft(tensors, bias=1.1)
    else:
        tensors = _with_clear_routing(_with_draft(tensors, bias=1.4), config)
    save_file(tensors, folder / "drafted")
    (folder / "drafted").replace(folder / WEIGHTS)


def _with_draft(tensors, bias):
    """Adds MTP weights, and makes the next token predictable from the last so that drafts can be accepted.

    The LM head is biased by `bias` towards the id after each token, which gives an acceptance rate of about 70%.
    """
    embedding = tensors["model.embed_tokens.weight"].float()
    predecessors = torch.nn.functional.normalize(embedding).roll(1, 0)
    changed = {"lm_head.weight": tensors["lm_head.weight"] + bias * predecessors}
    layer = f"model.layers.{GLM_LAYERS}"
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        changed[f"{layer}.{norm}.weight"] = 1 + torch.randn(HIDDEN) / 10
    from_hidden_state = torch.randn(HIDDEN, HIDDEN) / HIDDEN**0.5 / 2
    changed[f"{layer}.eh_proj.weight"] = torch.cat([embedding.std() * torch.eye(HIDDEN), from_hidden_state], 1)
    return tensors | {name: tensor.bfloat16() for name, tensor in changed.items()}


def _with_clear_routing(tensors, config):
    """Encodes each token's experts in the first channels of its embedding.

    Otherwise rounding changes the routing of a few percent of tokens, whose errors of 1 and more would hide a wrong
    draft.
    """
    count, chosen = config["n_routed_experts"], config["num_experts_per_tok"]
    embedding = tensors["model.embed_tokens.weight"].clone()
    embedding[:, :count] = torch.where(torch.rand(VOCABULARY, count).argsort(1) < chosen, 6, -6)
    routers = {name: tensor for name, tensor in tensors.items() if name.endswith(".mlp.gate.weight")}
    for name, router in routers.items():
        routers[name] = router / 4 + 1.5 * torch.eye(count, HIDDEN, dtype=router.dtype)[torch.randperm(count)]
    return tensors | routers | {"model.embed_tokens.weight": embedding}


RECIPES = {
    "gemma-4": (gemma, random_weights.modelopt_nvfp4),
    "glm-5.3": (glm, random_weights.modelopt_nvfp4),
    "glm-5.3-fp8": (glm, random_weights.block_fp8),
    "glm-5.3-bf16": (glm, None),
    "llama-4": (llama, random_weights.modelopt_nvfp4),
    "llama-4-fp8": (llama, random_weights.modelopt_fp8),
    "llama-4-int4": (llama, random_weights.compressed_int4),
}

if __name__ == "__main__":
    write, storage = RECIPES[sys.argv[1]]
    write(Path(sys.argv[2]), storage)
