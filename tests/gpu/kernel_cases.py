"""Run by an engine's interpreter: prints the Hopper kernels' error against float32 in each case, as JSON."""

import json
import os

import torch

from serving.plugins.hopper import dense, dense_tiles, experts
from serving.plugins.hopper.marlin_layout import unpack_marlin
from serving.plugins.hopper.paths import BOUND_BY_MEMORY, IN_FP8
from serving.plugins.hopper.router import Router
from serving.plugins.hopper.runtime import compile_variants
from serving.plugins.hopper.schedules import Schedule
from serving.plugins.hopper.tiling import Activation, Tiling
from testkit.layers.random_layer import PackedLayer, Shape, frobenius_error, relative_error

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
SCHEDULES = {
    "narrow": Schedule(Tiling(32, 2, 1, 2, 2), Tiling(32, 4, 1, 2, 1)),
    "wide": Schedule(Tiling(160, 2, 2, 1, 1), Tiling(160, 2, 2, 1, 1)),
    **{f"both, {schedule.up.tokens} wide": schedule for schedule in BOUND_BY_MEMORY.values()},
    "as served": None,
    "fp8": IN_FP8,
}


def poisoned_output(hidden):
    """Also fills the allocator's free memory with NaN, which is what the layer's own buffers will be cut from."""
    for size in () if os.environ.get(NO_ALLOCATOR) else (2**17, 2**26):
        litter = [torch.full((size,), torch.nan, dtype=torch.bfloat16) for _ in range(8)]
        del litter
    return torch.full_like(hidden, torch.nan)


def fp8_errors(name, result, expected):
    yield f"fp8: {name}", frobenius_error(result, expected)
    yield f"fp8's worst token: {name}", relative_error(result, expected)


def errors(name, schedule, result, expected):
    return fp8_errors(name, result, expected) if schedule is IN_FP8 else [(name, relative_error(result, expected))]


def run(name, layer, schedule, batch):
    output = poisoned_output(batch[0])
    layer.forward(schedule, *batch, output)
    return errors(name, schedule, output, layer.reference(*batch))


def replay(name, layer, schedule, tokens):
    """A graph that was captured under one routing, replayed under another."""
    batch, later = layer.batch(tokens), layer.batch(tokens, skew=3)
    output, graph = poisoned_output(batch[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.forward(schedule, *batch, output)
    graph.replay()
    for tensor, value in zip(batch, later, strict=True):
        tensor.copy_(value)
    graph.replay()
    return errors(name, schedule, output, layer.reference(*later))


def expert_cases():
    fixed = [schedule for schedule in SCHEDULES.values() if schedule]
    compile_variants(each for shape in SHAPES.values() for each in experts.variants(fixed, shape.activation))
    for name, shape in SHAPES.items():
        layer = PackedLayer(shape)
        for label, schedule in SCHEDULES.items():
            # The skew leaves some experts empty and gives others nearly every token.
            sizes = {7: 0, 333: 0, 1021: 3} | ({} if schedule else {1: 0, 2: 3, 3: 0})
            for tokens, skew in sizes.items():
                yield from run(f"{name}, {label}, {tokens} tokens", layer, schedule, layer.batch(tokens, skew))
            yield from replay(f"{name}, {label}, replayed", layer, schedule, 333 if schedule else 2)


def mapped_cases():
    expert_map = torch.full((64,), -1, dtype=torch.int32)
    expert_map[1::4] = torch.arange(16, dtype=torch.int32)
    layer = PackedLayer(SHAPES["silu 768"], expert_map)
    for label, schedule in SCHEDULES.items():
        hidden, weights, ids = layer.batch(129 if schedule else 2)
        ids[1::5] = -1
        yield from run(f"64-bit ids, {label}", layer, schedule, (hidden, weights, ids.long()))
        yield from run(f"expert map and padding, {label}", layer, schedule, (hidden, weights, ids))
        yield from run(f"no expert on this rank, {label}", layer, schedule, (hidden, weights, ids * 0))


def softmax_choice(hidden, gate, top_k, renormalize, gains=None):
    shares, ids = (hidden.double() @ gate.double().T).softmax(-1).sort(descending=True, stable=True)
    weights = shares[:, :top_k] / (shares[:, :top_k].sum(-1, keepdim=True) if renormalize else 1)
    return weights.float() * (1 if gains is None else gains[ids[:, :top_k]]), ids[:, :top_k]


def router_cases():
    for router in (Router(128, 2048, 8, True), Router(60, 2080, 4, False), Router(512, 1024, 10, True)):
        gate = torch.randn(router.experts, router.hidden, dtype=torch.bfloat16) / 20
        # A tie.
        gate[1] = gate[0]
        for tokens in (1, 5, 100):
            hidden, padding = torch.randn(tokens, router.hidden, dtype=torch.bfloat16), torch.arange(tokens) % 7 == 3
            gains = 0.5 + torch.rand(router.experts, dtype=torch.bfloat16) if tokens == 5 else None
            weights, ids = router.choose(hidden, gate, padding, gains)
            expected, chosen = softmax_choice(hidden, gate, router.top_k, router.renormalize, gains)
            yield f"{router}, ids of {tokens} tokens", int((ids != chosen.masked_fill(padding[:, None], -1)).sum())
            yield f"{router}, weights of {tokens} tokens", relative_error(weights, expected * ~padding[:, None])


def dense_cases():
    """Any bits are a layer in Marlin's layout. vllm_layer_cases.py holds `unpack_marlin` to a checkpoint's."""
    for rows, columns in ((5120, 2048), (2048, 4096), (170, 384)):
        padded = -(-rows // 64) * 64
        words = torch.randint(-(2**31), 2**31, (columns // 16, 2 * padded), dtype=torch.int32)
        scales = torch.randint(128, 240, (columns // 16, padded), dtype=torch.uint8)
        weights = words, scales, torch.tensor([2.0**108])
        matrix = unpack_marlin(*weights, torch.empty(rows, columns))
        for tokens in (1, 8, 9, 31, 64, 65, 200, 1023):
            hidden = torch.randn(tokens, columns, dtype=torch.bfloat16)
            for kernel in (kernel for kernel in (dense, dense_tiles) if kernel.suits(hidden, rows)):
                poisoned_output(hidden)
                error = relative_error(kernel.multiply(hidden, *weights, rows), hidden.float() @ matrix.T)
                yield f"{kernel.__name__}, {rows} x {columns}, {tokens} tokens", error


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        print(json.dumps(dict([*router_cases(), *dense_cases(), *expert_cases(), *mapped_cases()])))
