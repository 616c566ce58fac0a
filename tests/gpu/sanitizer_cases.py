"""As kernel_cases.py: every shipped tiling, on layers that are ragged, and small enough for compute-sanitizer."""

import json

import torch

from serving.plugins.hopper import experts
from serving.plugins.hopper.paths import BOUND_BY_MEMORY, IN_FP8
from serving.plugins.hopper.runtime import compile_variants
from serving.plugins.hopper.schedules import read_table
from serving.plugins.hopper.tiling import Activation
from testkit.layers.random_layer import PackedLayer, Shape
from tests.gpu.fused_layer_cases import fused_layer_cases
from tests.gpu.kernel_cases import dense_cases, router_cases, run


def expert_cases(shape):
    ladders = [ladder for ladder in read_table() if ladder.gated == shape.activation.gated]
    schedules = {*BOUND_BY_MEMORY.values(), IN_FP8, *(each for ladder in ladders for each in ladder.rungs.values())}
    compile_variants(experts.variants(schedules, shape.activation))
    layer = PackedLayer(shape)
    for schedule, tokens in [(None, 1), (None, 2), *((each, tokens) for each in schedules for tokens in (9, 401))]:
        yield from run(f"{shape}, {schedule}, {tokens} tokens", layer, schedule, layer.batch(tokens, skew=1))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        shapes = (Shape(4, 304, 704, 2, Activation.GELU_TANH), Shape(4, 304, 704, 3, Activation.RELU2))
        cases = (*router_cases(), *dense_cases(), *(case for shape in shapes for case in expert_cases(shape)))
        print(json.dumps(dict([*cases, *fused_layer_cases()])))
