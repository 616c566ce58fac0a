"""As kernel_cases.py: every shipped tiling, on layers of uneven sizes that are small enough for compute-sanitizer."""

import json

import torch

from serving.plugins.hopper.jit.launch import compile_kernels
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe import gemm
from serving.plugins.hopper.ops.moe.dispatch import FP8_CONFIG, MEMORY_BOUND_CONFIGS
from serving.plugins.hopper.ops.moe.tuned_configs import read_table
from testkit.layers.random_layer import PackedLayer, Shape
from tests.gpu.fused_layer_cases import fused_layer_cases
from tests.gpu.kernel_cases import dense_cases, router_cases, run


def expert_cases(shape):
    table = [tuned for tuned in read_table() if tuned.gated == shape.activation.gated]
    configs = {
        *MEMORY_BOUND_CONFIGS.values(),
        FP8_CONFIG,
        *(each for tuned in table for each in tuned.by_tokens_per_expert.values()),
    }
    compile_kernels(gemm.kernels(configs, shape.activation))
    layer = PackedLayer(shape)
    for config, tokens in [(None, 1), (None, 2), *((each, tokens) for each in configs for tokens in (9, 401))]:
        yield from run(f"{shape}, {config}, {tokens} tokens", layer, config, layer.batch(tokens, skew=1))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        shapes = (Shape(4, 304, 704, 2, Activation.GELU_TANH), Shape(4, 304, 704, 3, Activation.RELU2))
        cases = (*router_cases(), *dense_cases(), *(case for shape in shapes for case in expert_cases(shape)))
        print(json.dumps(dict([*cases, *fused_layer_cases()])))
