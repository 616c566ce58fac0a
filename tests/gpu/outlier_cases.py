"""Run by an engine's interpreter: prints, as JSON, the errors of FP8 prefill on inputs and weights with outliers.

Outliers that reach the output hide what happens to the other values. So each kind is also tried where it only sets the
scale. Beside each error are that of simulated FP8 and that of a control: clipped outliers, or rounding to INT8.
"""

import itertools
import json
import os
from functools import partial

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.layers import worker_context
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.layers.random_layer import RandomLayer, Shape, activate, dequantize, frobenius_error, relative_error
from testkit.layers.vllm_layers import vllm_experts, vllm_linear

SHAPE, TOKENS = Shape(4, 704, 2816, 2, Activation.GELU_TANH), 1025
CHANNELS, CHANNEL_GAIN, BLOCK_GAIN = [5, 700, 1411, 2800], 300, 400
E4M3, LARGEST = torch.float8_e4m3fn, 448


def with_outliers(kind, reaches_output):
    """Returns a layer whose ordinary block scales are within a factor of two, and a batch."""
    layer = RandomLayer(SHAPE)
    hidden, weights, ids = layer.batch(TOKENS)
    ordinary = LARGEST / (BLOCK_GAIN if kind == "one block scale" else 1)
    for values, scales, global_scales in (layer.up, layer.down):
        drawn = ordinary * (1 + torch.rand(scales.shape, dtype=torch.float32)) / 2
        global_scales *= LARGEST / ordinary / 3
        if kind == "one block scale":
            drawn[:, 3, 2] = LARGEST
            values[:, 3, 16:24] *= int(reaches_output)
        scales.copy_(drawn.to(E4M3))
    if kind == "four channels":
        hidden[:, CHANNELS] *= CHANNEL_GAIN
        layer.up[0][:, :, [channel // 2 for channel in CHANNELS]] *= int(reaches_output)
    return layer, (hidden, weights, ids)


def exact(x, matrix, _global_scale):
    return x @ matrix.T


def in_fp8(x, matrix, global_scale):
    """Simulates the FP8 path: per-token activation scales, and weights of value * block scale / 8."""
    scales, folded = x.abs().amax(1, keepdim=True) / LARGEST, 8 * global_scale
    rounded = (x / scales).clamp(-LARGEST, LARGEST).to(E4M3).float() * scales
    return (rounded @ (matrix / folded).to(E4M3).float().T * folded).bfloat16().float()


def in_int8(x, matrix, global_scale):
    steps, step = x.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127, 6 * LARGEST * global_scale / 127
    return ((x / steps).round() * steps) @ ((matrix / step).round() * step).T


def clipped(x, matrix, _global_scale):
    x, matrix = (each.clamp(-30 * each.abs().median(), 30 * each.abs().median()) for each in (x, matrix))
    return x @ matrix.T


def through_experts(layer, batch, multiply):
    hidden, weights, ids = batch
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in range(SHAPE.experts):
        tokens, choices = torch.where(ids == expert)
        inner = multiply(hidden[tokens].float(), dequantize(layer.up, expert), layer.up[2][expert])
        inner = activate(SHAPE.activation, *inner.chunk(2, -1))
        output = multiply(inner, dequantize(layer.down, expert), layer.down[2][expert])
        total[tokens] += output * weights[tokens, choices, None]
    return total


def through_dense(layer, batch, multiply):
    return multiply(batch[0].float(), dequantize(layer.up), layer.up[2][0])


def outlier_cases():
    for kind, reaches_output in itertools.product(("four channels", "one block scale"), (True, False)):
        layer, batch = with_outliers(kind, reaches_output)
        results = {
            "experts": (vllm_experts(layer).forward_modular(*batch), through_experts),
            "dense": (vllm_linear(tuple(each[:1] for each in layer.up))(batch[0]), through_dense),
        }
        for name, (result, through) in results.items():
            reference = partial(through, layer, batch)
            expected, simulated = reference(exact), reference(in_fp8)
            figures = {"error": frobenius_error(result, expected), "simulated": frobenius_error(simulated, expected)}
            figures |= {
                "worst": relative_error(result, expected),
                "simulated worst": relative_error(simulated, expected),
            }
            figures["control"] = frobenius_error(reference(clipped if reaches_output else in_int8), expected)
            yield f"{name}, {kind}, {reaches_output=}", figures


if __name__ == "__main__":
    torch.manual_seed(0)
    os.environ[FP8_PREFILL_ENV] = "1"
    with worker_context() as config, set_forward_context(None, config), torch.device("cuda"), torch.no_grad():
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        print(json.dumps(dict(outlier_cases())))
