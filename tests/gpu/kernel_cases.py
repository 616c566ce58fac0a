"""Run by an engine's interpreter: prints the Hopper kernels' error against float32 in each case, as JSON."""

import json
import os

import torch

from serving.plugins.hopper.jit.launch import compile_kernels
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear import nvfp4_gemm, nvfp4_gemv
from serving.plugins.hopper.ops.linear.marlin_layout import dequantize_marlin
from serving.plugins.hopper.ops.moe import gemm
from serving.plugins.hopper.ops.moe.dispatch import FP8_CONFIG, MEMORY_BOUND_CONFIGS
from serving.plugins.hopper.ops.moe.router import RouterTopK
from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling
from serving.plugins.hopper.ops.sizes import cdiv
from testkit.layers.random_layer import PackedLayer, Shape, frobenius_error, relative_error
from testkit.layers.reference_ops import router_topk

NO_ALLOCATOR = "PYTORCH_NO_CUDA_MEMORY_CACHING"
SHAPES = {
    "silu 768": Shape(16, 768, 2048, 8),
    "gelu 704": Shape(16, 704, 2816, 8, Activation.GELU_TANH),
    "gelu 176": Shape(16, 176, 2816, 8, Activation.GELU_TANH),
    "relu2 1856": Shape(16, 1856, 2688, 6, Activation.RELU2),
    "weight on input": Shape(16, 1024, 5120, 1, weight_on_input=True),
    "small scales": Shape(16, 256, 1024, 8, scale_codes=31),
    "ten of 1024 experts": Shape(1024, 48, 192, 10),
}
CONFIGS = {
    "narrow": GemmConfig(Tiling(32, 2, 1, 2, 2), Tiling(32, 4, 1, 2, 1)),
    "wide": GemmConfig(Tiling(160, 2, 2, 1, 1), Tiling(160, 2, 2, 1, 1)),
    **{f"fused, {config.up.tokens} wide": config for config in MEMORY_BOUND_CONFIGS.values()},
    "as served": None,
    "fp8": FP8_CONFIG,
}


def poisoned_output(hidden):
    """Returns an output of NaN, and fills the allocator's free memory, and so the layer's temporaries, with NaN too."""
    for size in () if os.environ.get(NO_ALLOCATOR) else (2**17, 2**26):
        garbage = [torch.full((size,), torch.nan, dtype=torch.bfloat16) for _ in range(8)]
        del garbage
    return torch.full_like(hidden, torch.nan)


def fp8_errors(name, result, expected):
    yield f"fp8: {name}", frobenius_error(result, expected)
    yield f"fp8's worst token: {name}", relative_error(result, expected)


def errors(name, config, result, expected):
    return fp8_errors(name, result, expected) if config is FP8_CONFIG else [(name, relative_error(result, expected))]


def run(name, layer, config, batch):
    output = poisoned_output(batch[0])
    layer.forward(config, *batch, output)
    return errors(name, config, output, layer.reference(*batch))


def replay(name, layer, config, tokens):
    """Captures a CUDA graph with one routing, and replays it with another."""
    batch, later = layer.batch(tokens), layer.batch(tokens, skew=3)
    output, graph = poisoned_output(batch[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.forward(config, *batch, output)
    graph.replay()
    for tensor, value in zip(batch, later, strict=True):
        tensor.copy_(value)
    graph.replay()
    return errors(name, config, output, layer.reference(*later))


def expert_cases():
    fixed = [config for config in CONFIGS.values() if config]
    compile_kernels(each for shape in SHAPES.values() for each in gemm.kernels(fixed, shape.activation))
    for name, shape in SHAPES.items():
        layer = PackedLayer(shape)
        for label, config in CONFIGS.items():
            # The skew leaves some experts empty and gives others nearly every token.
            sizes = {7: 0, 333: 0, 1021: 3} | ({} if config else {1: 0, 2: 3, 3: 0})
            for tokens, skew in sizes.items():
                yield from run(f"{name}, {label}, {tokens} tokens", layer, config, layer.batch(tokens, skew))
            yield from replay(f"{name}, {label}, replayed", layer, config, 333 if config else 2)


def mapped_cases():
    expert_map = torch.full((64,), -1, dtype=torch.int32)
    expert_map[1::4] = torch.arange(16, dtype=torch.int32)
    layer = PackedLayer(SHAPES["silu 768"], expert_map)
    for label, config in CONFIGS.items():
        hidden, weights, ids = layer.batch(129 if config else 2)
        ids[1::5] = -1
        yield from run(f"64-bit ids, {label}", layer, config, (hidden, weights, ids.long()))
        yield from run(f"expert map and padding, {label}", layer, config, (hidden, weights, ids))
        yield from run(f"no expert on this rank, {label}", layer, config, (hidden, weights, ids * 0))


ROUTERS = [RouterTopK(128, 2048, 8, True), RouterTopK(60, 2080, 4, False), RouterTopK(512, 1024, 10, True)]
ROUTERS += [RouterTopK(16, 5120, 1, False, sigmoid=True), RouterTopK(32, 512, 8, True, sigmoid=True, scale=2.5)]
ROUTERS += [RouterTopK(256, 6144, 8, True, sigmoid=True, scale=2.5), RouterTopK(144, 5120, 3, False)]


def router_cases():
    for router in ROUTERS:
        gate = torch.randn(router.experts, router.hidden, dtype=torch.bfloat16) / router.hidden**0.5
        bias = torch.rand(router.experts) / 4 if router.scale != 1 else None
        # A tie.
        gate[1] = gate[0]
        for tokens in (1, 5, min(100, router.max_tokens - 1)):
            hidden, padding = torch.randn(tokens, router.hidden, dtype=torch.bfloat16), torch.arange(tokens) % 7 == 3
            scales = 0.5 + torch.rand(router.experts, dtype=torch.bfloat16) if tokens == 5 else None
            weights, ids = router.run(hidden, gate, padding, scales, bias)
            expected, chosen = router_topk(router, hidden, gate, scales, bias)
            yield f"{router}, ids of {tokens} tokens", int((ids != chosen.masked_fill(padding[:, None], -1)).sum())
            yield f"{router}, weights of {tokens} tokens", relative_error(weights, expected * ~padding[:, None])


def dense_cases():
    """Random bits are a valid Marlin layer. vllm_layer_cases.py checks `dequantize_marlin` against a checkpoint."""
    for rows, columns in ((5120, 2048), (2048, 4096), (170, 384)):
        padded = cdiv(rows, 64) * 64
        words = torch.randint(-(2**31), 2**31, (columns // 16, 2 * padded), dtype=torch.int32)
        scales = torch.randint(128, 240, (columns // 16, padded), dtype=torch.uint8)
        weights = words, scales, torch.tensor([2.0**108])
        matrix = dequantize_marlin(*weights, torch.empty(rows, columns))
        for tokens in (1, 8, 9, 31, 64, 65, 200, 1023):
            hidden = torch.randn(tokens, columns, dtype=torch.bfloat16)
            for op in (op for op in (nvfp4_gemv, nvfp4_gemm) if op.is_preferred(hidden, rows)):
                poisoned_output(hidden)
                error = relative_error(op.run(hidden, *weights, rows), hidden.float() @ matrix.T)
                yield f"{op.__name__}, {rows} x {columns}, {tokens} tokens", error


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        print(json.dumps(dict([*router_cases(), *dense_cases(), *expert_cases(), *mapped_cases()])))
