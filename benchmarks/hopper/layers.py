"""Times vLLM's NVFP4 layers on Patchbay's kernels and on the stock ones, after checking each against float32.

With the patched engine's interpreter on a Hopper GPU: python -m benchmarks.hopper.layers OUT.json
"""

import json
import math
import os
import statistics
import sys
from functools import partial
from importlib.metadata import version
from operator import call
from pathlib import Path
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks.hopper.timing import microseconds, use_gpu
from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.sweep.measurement import limit_humming_tiles
from serving.plugins.hopper.ops.moe.dispatch import MIN_FP8_TOKENS_PER_EXPERT
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from serving.plugins.hopper.vllm.linear import MIN_FP8_TOKENS
from testkit.layers.random_layer import SHAPES, RandomLayer, dequantize, random_projection, relative_error
from testkit.layers.vllm_layers import vllm_experts, vllm_linear, weight_bytes

MODELS = ("qwen3-omni", "gemma-4", "glm-5.3-tp8", "llama-4")
TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
BACKENDS = {"patchbay": "auto", "marlin": "marlin", "humming": "humming"}
DENSE = {"qwen3-omni qkv": (5120, 2048), "qwen3-omni o": (2048, 4096), "llama-4 shared up": (16384, 5120)}
DENSE_TOKENS = (1, 8, 32, 128, 256, 512, 2048, 8192)
# Several routings in turn, so that L2 does not hold the weights.
ROUTINGS = 8
# Likewise, copies of a dense layer that take this much.
DENSE_BYTES = 2**27
BYTES_PER_WEIGHT = 9 / 16
# Keyed by PATCHBAY_FP8_PREFILL. Only a broken kernel is this far off; timing one would mean nothing.
MAX_ERROR = {"0": 0.05, "1": 0.2}


def hardware_limits():
    square, long = torch.randn(8192, 8192, dtype=torch.bfloat16), torch.zeros(2**30, dtype=torch.bfloat16)
    multiply, copy = partial(torch.mm, square, square), partial(torch.neg, long, out=long.clone())
    multiply()
    return {
        "flop_per_us": 2 * len(square) ** 3 / microseconds([multiply]),
        "bytes_per_us": 2 * long.nbytes / microseconds([copy]),
    }


def floor(shape, batches, limits):
    weights = 3 * shape.width * shape.hidden
    active = statistics.mean(len(ids.unique()) for _, _, ids in batches)
    reading = active * weights * BYTES_PER_WEIGHT / limits["bytes_per_us"]
    return max(reading, 2 * batches[0][2].numel() * weights / limits["flop_per_us"])


def measured(forward, batches, expected):
    if not (error := relative_error(forward(*batches[0]), expected)) < MAX_ERROR[os.environ[FP8_PREFILL_ENV]]:
        raise AssertionError(f"{forward} is wrong by {error} at {len(expected)} tokens")
    return {"us": round(microseconds([partial(forward, *batch) for batch in batches]), 1), "error": round(error, 4)}


def in_fp8():
    return mock.patch.dict(os.environ, {FP8_PREFILL_ENV: "1"})


def expert_cells(model, limits):
    layer = RandomLayer(SHAPES[model])
    limit_humming_tiles([tokens * layer.shape.top_k for tokens in TOKENS])
    built = {name: vllm_experts(layer, backend) for name, backend in BACKENDS.items()}
    assert built["patchbay"].quant_method.nvfp4_backend.name == "PLUGIN", "Patchbay's kernels were not selected"
    with in_fp8():
        fp8_experts = vllm_experts(layer)
    for tokens in TOKENS:
        batches = [layer.batch(tokens) for _ in range(ROUTINGS)]
        expected = layer.reference(*batches[0])
        cell = {"model": model, "tokens": tokens, "floor": round(floor(layer.shape, batches, limits), 1)}
        for name, experts in built.items():
            cell[name] = measured(experts.forward_modular, batches, expected) | {"bytes": weight_bytes(experts)}
        if tokens * layer.shape.top_k / layer.shape.experts >= MIN_FP8_TOKENS_PER_EXPERT:
            with in_fp8():
                cell["fp8"] = measured(fp8_experts.forward_modular, batches, expected)
        yield cell


def dense_cells(model):
    rows, columns = DENSE[model]
    projection = random_projection(1, rows, columns)
    copies = range(math.ceil(DENSE_BYTES / (rows * columns * BYTES_PER_WEIGHT)))
    built = {name: [vllm_linear(projection, backend) for _ in copies] for name, backend in BACKENDS.items()}
    for tokens in DENSE_TOKENS:
        hidden = torch.randn(tokens, columns, dtype=torch.bfloat16)
        expected = hidden.float() @ dequantize(projection).T
        times = {name: measured(call, [(copy, hidden) for copy in built[name]], expected) for name in built}
        if tokens >= MIN_FP8_TOKENS:
            with in_fp8():
                times["fp8"] = measured(call, [(copy, hidden) for copy in built["patchbay"]], expected)
        yield {"model": model, "tokens": tokens} | times


def main(target):
    os.environ[FP8_PREFILL_ENV] = "0"
    config = engine_config(max_num_batched_tokens=max(TOKENS))
    with worker_context(config), set_forward_context(None, config), torch.no_grad():
        use_gpu()
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        limits = hardware_limits()
        host = {"gpu": torch.cuda.get_device_name(), "vllm": version("vllm"), "torch": torch.__version__, **limits}
        record = {part: host | {"cells": []} for part in ("experts", "dense")}
        parts = [("dense", dense_cells(model)) for model in DENSE]
        parts += [("experts", expert_cells(model, limits)) for model in MODELS]
        for part, cells in parts:
            for cell in cells:
                print(cell, flush=True)
                record[part]["cells"].append(cell)
                target.write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
