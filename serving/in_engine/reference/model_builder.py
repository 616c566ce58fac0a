"""Builds a checkpoint's model on the meta device, and finds its text decoder and its safetensors shards."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from serving.in_engine.reference import CheckpointError

_SUPPORTED_QUANT_METHODS = (None, "fp8", "modelopt", "compressed-tensors")


def read_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Transformers cannot read config.json: {str(error).splitlines()[0]}") from None
    quantization = getattr(config, "quantization_config", None) or {}
    if (method := quantization.get("quant_method")) not in _SUPPORTED_QUANT_METHODS:
        raise CheckpointError(f"The reference reads BF16, FP8, NVFP4 and compressed-tensors' INT4, and not {method}.")
    if quantization.get("transform_config"):
        raise CheckpointError("The checkpoint's weights are rotated, which the reference cannot undo.")
    if getattr(config.get_text_config(), "num_kv_shared_layers", 0):
        raise CheckpointError("Its layers share a KV cache, so they cannot be run one at a time.")
    return config


def has_fp8_kv_cache(folder: Path, config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    if not settings and (older := folder / "hf_quant_config.json").exists():
        settings = json.loads(older.read_text())
    settings = settings | settings.get("quantization", {})
    return bool(settings.get("kv_cache_scheme") or str(settings.get("kv_cache_quant_algo")).upper() == "FP8")


def weight_only_layers(config: Any) -> tuple[str, ...]:
    """Return the name prefixes of a mixed checkpoint's W4A16 layers. Servers ignore any input scales that they have."""
    layers = (getattr(config, "quantization_config", None) or {}).get("quantized_layers") or {}
    return tuple(f"{name}." for name, layer in layers.items() if layer.get("quant_algo") == "W4A16_NVFP4")


def build_meta_model(config: Any, device: str) -> Any:
    """Build the model with parameters on the meta device. Non-persistent buffers, such as RoPE's, are real."""
    name = (config.architectures or ["this architecture"])[0]
    if not hasattr(transformers, name):
        raise CheckpointError(f"Transformers {transformers.__version__} has no class for {name}.")
    with torch.device("meta"):
        model = getattr(transformers, name)._from_config(config, dtype=torch.float32, attn_implementation="sdpa")
    for module in model.modules():
        for buffer in module._non_persistent_buffers_set:
            if (table := getattr(module, buffer)) is not None:
                setattr(module, buffer, torch.empty_like(table, device=device))
        module._is_hf_initialized = False
    model.initialize_weights()
    return model.eval()


def decoder_layers(model: Any) -> tuple[Any, Any]:
    """Return the text decoder and its list of layers."""
    embedding = model.get_input_embeddings()
    for module in model.modules():
        lists = [child for child in module.children() if isinstance(child, torch.nn.ModuleList)]
        if len(lists) == 1 and embedding in module.children():
            return module, lists[0]
    raise CheckpointError(f"{type(model).__name__} is not a causal decoder with one stack of layers.")


def tensor_renamer(model: Any) -> Callable[[str], str]:
    """Return a function that maps a checkpoint's tensor name to the model's."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]

    def rename(name: str) -> str:
        for each in renamings:
            name, _ = each.rename_source_key(name)
        return name

    return rename


def find_shards(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        return sorted({folder / name for name in json.loads(index.read_text())["weight_map"].values()})
    if not (shards := sorted(folder.glob("*.safetensors"))):
        raise CheckpointError(f"{folder} has no weights in safetensors files.")
    return shards
