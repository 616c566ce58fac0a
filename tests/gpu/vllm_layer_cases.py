"""Run by an engine's interpreter: prints the error against float32 of vLLM's layers on the Hopper kernels, as JSON."""

import itertools
import json
import os
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.sweep.measurement import limit_humming_tiles
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.layers.random_layer import RandomLayer, Shape, dequantize, random_projection, relative_error
from testkit.layers.reference_ops import softmax_topk
from testkit.layers.vllm_layers import COMPRESSED, MODELOPT, vllm_experts, vllm_linear, vllm_routed_experts
from tests.gpu.kernel_cases import SHAPES, fp8_errors, poisoned_output


def vllm_cases():
    """Runs vLLM's own layers, which dispatch by batch size."""
    for format in (MODELOPT, COMPRESSED):
        for name, shape in SHAPES.items():
            layer = RandomLayer(shape)
            experts = vllm_experts(layer, format=format)
            assert experts.quant_method.nvfp4_backend.name == "PLUGIN"
            for tokens in (1, 3, 19, 77, 333, 1021, 4099):
                batch = layer.batch(tokens, skew=tokens % 3)
                poisoned_output(batch[0])
                error = relative_error(experts.forward_modular(*batch), layer.reference(*batch))
                yield f"{name}, {format}, {tokens} tokens", error
        for rows, columns in ((5120, 2048), (200, 176), (8192, 1424), (170, 384)):
            projection = random_projection(1, rows, columns)
            linear = vllm_linear(projection, format=format)
            for tokens in (1, 2, 7, 8, 9, 33, 100, 511, 512, 1021, 1025):
                hidden = torch.randn(tokens, columns, dtype=torch.bfloat16)
                poisoned_output(hidden)
                error = relative_error(linear(hidden), hidden.float() @ dequantize(projection).T)
                yield f"dense {rows} x {columns}, {format}, {tokens} tokens", error


def routed_cases():
    layer = RandomLayer(Shape(128, 64, 2048, 8))
    # Eighths times small whole numbers add up exactly, so that only ties are left to decide.
    gate = (torch.randint(-1, 2, (128, 2048)) * (torch.rand(128, 2048) < 0.02) / 8).bfloat16()
    for renormalize in (True, False):
        runner = vllm_routed_experts(layer, gate, renormalize=renormalize)
        assert runner.plugin_router is not None
        for tokens in (1, 2, 9, 256, 257):
            hidden = torch.randint(-3, 4, (tokens, 2048)).bfloat16()
            expected = layer.reference(hidden, *softmax_topk(hidden, gate, 8, renormalize))
            yield f"routed, {renormalize=}, {tokens} tokens", relative_error(runner(hidden, hidden), expected)


def fp8_cases():
    for format in (MODELOPT, COMPRESSED):
        layer, projection = RandomLayer(SHAPES["gelu 704"]), random_projection(1, 5120, 2048)
        batch, hidden = layer.batch(1021), torch.randn(1025, 2048, dtype=torch.bfloat16)
        answer = vllm_experts(layer, format=format).forward_modular(*batch)
        yield from fp8_errors(f"experts, {format}", answer, layer.reference(*batch))
        answer = vllm_linear(projection, format=format)(hidden)
        yield from fp8_errors(f"dense, {format}", answer, hidden.float() @ dequantize(projection).T)


def unequal_scale_cases():
    """Shards with different global scales, also on vLLM's own Hopper backends."""
    shape, tokens = SHAPES["gelu 704"], (1, 77, 600)
    limit_humming_tiles([*tokens, *(count * shape.top_k for count in tokens)])
    layer = RandomLayer(shape, up_over_gate=torch.logspace(-1, 1, shape.experts, base=2, dtype=torch.float32))
    fused = random_projection(3, 1024, 2048)
    matrix = torch.cat([dequantize(fused, shard) for shard in range(3)])
    for format, backend in itertools.product((MODELOPT, COMPRESSED), ("auto", "marlin", "humming")):
        experts, linear = vllm_experts(layer, backend, format), vllm_linear(fused, backend, format)
        for count in tokens:
            name = f"{backend}, {format}, {count} tokens"
            batch, hidden = layer.batch(count), torch.randn(count, 2048, dtype=torch.bfloat16)
            yield f"unequal experts, {name}", relative_error(experts.forward_modular(*batch), layer.reference(*batch))
            yield f"unequal shards, {name}", relative_error(linear(hidden), hidden.float() @ matrix.T)


if __name__ == "__main__":
    torch.manual_seed(0)
    with worker_context() as config, set_forward_context(None, config), torch.device("cuda"), torch.no_grad():
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        with mock.patch.dict(os.environ, {FP8_PREFILL_ENV: "0"}):
            errors = dict(itertools.chain(vllm_cases(), routed_cases()))
        with mock.patch.dict(os.environ, {FP8_PREFILL_ENV: "1"}):
            errors |= fp8_cases()
        with mock.patch.dict(os.environ, {FP8_PREFILL_ENV: "0"}):
            print(json.dumps(errors | dict(unequal_scale_cases())))
