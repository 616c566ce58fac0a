"""`random_checkpoint FOLDER` writes a small NVFP4 MoE checkpoint with random weights."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from testkit.checkpoints.formats import MODELOPT_NVFP4
from testkit.checkpoints.tiny_qwen import quantized_qwen3_moe
from testkit.layers.random_layer import random_projection

# Fused layers must share one global scale.
GLOBAL_SCALE = 2e-4


def random_tensor(name, dtype, shape):
    if dtype == "U8":
        return random_projection(1, shape[0], 2 * shape[1])[0][0]
    if dtype == "F8_E4M3":
        return random_projection(1, shape[0], 16 * shape[1])[1][0]
    if dtype == "F32":
        return torch.tensor(GLOBAL_SCALE)
    if "norm" in name:
        return torch.ones(shape, dtype=torch.bfloat16)
    # With small embeddings, the layers dominate the output.
    return (torch.randn(shape) / shape[1] ** 0.5).bfloat16()


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    # Every token is routed to every expert, so that rounding cannot change the routing.
    config, tensors = quantized_qwen3_moe(MODELOPT_NVFP4, num_hidden_layers=2, num_experts=4, num_experts_per_tok=4)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: random_tensor(name, *entry) for name, entry in tensors.items()}, folder / "model.safetensors")
