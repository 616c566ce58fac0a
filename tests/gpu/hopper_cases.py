"""Run by an engine's interpreter: prints the Hopper expert kernels' error against float32 in each case, as JSON."""

import itertools
import json

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks.hopper.random_layer import PackedLayer, RandomLayer, Shape, matrix_of, random_projection, relative_error
from benchmarks.hopper.vllm_layers import COMPRESSED, MODELOPT, vllm_experts, vllm_linear
from serving.in_engine.stand_ins.layers import building
from serving.in_engine.sweep.measure import spare_humming_unused_tiles
from serving.plugins.hopper.schedules import Schedule
from serving.plugins.hopper.tiling import Activation, Tiling

SHAPES = {
    "silu 768": Shape(16, 768, 2048, 8),
    "gelu 704": Shape(16, 704, 2816, 8, Activation.GELU_TANH),
    "gelu 176": Shape(16, 176, 2816, 8, Activation.GELU_TANH),
    "relu2 1856": Shape(16, 1856, 2688, 6, Activation.RELU2),
    "weight on input": Shape(16, 1024, 5120, 1, weight_on_input=True),
    "ten of 1024 experts": Shape(1024, 48, 192, 10),
}
SCHEDULES = {
    "unsorted": Schedule(Tiling(8, 1, 1, 4, 4), Tiling(8, 2, 1, 4, 2), sort=False),
    "narrow": Schedule(Tiling(32, 2, 1, 2, 2), Tiling(32, 4, 1, 2, 1)),
    "wide": Schedule(Tiling(160, 2, 2, 1, 1), Tiling(160, 2, 2, 1, 1)),
}


def poisoned_output(hidden):
    """Also fills the allocator's free memory with NaN, which is what the layer's own buffers will be cut from."""
    for size in (2**17, 2**26):
        litter = [torch.full((size,), torch.nan, dtype=torch.bfloat16) for _ in range(8)]
        del litter
    return torch.full_like(hidden, torch.nan)


def error_of(layer, schedule, batch):
    output = poisoned_output(batch[0])
    layer.forward(schedule, *batch, output)
    return relative_error(output, layer.reference(*batch))


def replayed_error(layer, schedule):
    """A graph that was captured under one routing, replayed under another."""
    batch, later = layer.batch(37), layer.batch(37, skew=3)
    output, graph = poisoned_output(batch[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.forward(schedule, *batch, output)
    for tensor, value in zip(batch, later, strict=True):
        tensor.copy_(value)
    graph.replay()
    return relative_error(output, layer.reference(*later))


def kernel_cases():
    for name, shape in SHAPES.items():
        layer = PackedLayer(shape)
        for label, schedule in SCHEDULES.items():
            # The skew leaves some experts empty and gives others nearly every token.
            for tokens, skew in ((1, 0), (7, 0), (333, 0), (1021, 3)):
                yield f"{name}, {label}, {tokens} tokens", error_of(layer, schedule, layer.batch(tokens, skew))
            yield f"{name}, {label}, replayed", replayed_error(layer, schedule)

    expert_map = torch.full((64,), -1, dtype=torch.int32)
    expert_map[1::4] = torch.arange(16, dtype=torch.int32)
    layer = PackedLayer(SHAPES["silu 768"], expert_map)
    for label, schedule in SCHEDULES.items():
        hidden, weights, ids = layer.batch(129)
        ids[::5] = -1
        yield f"64-bit ids, {label}", error_of(layer, schedule, (hidden, weights, ids.long()))
        yield f"expert map and padding, {label}", error_of(layer, schedule, (hidden, weights, ids))
        yield f"no expert on this rank, {label}", error_of(layer, schedule, (hidden, weights, ids * 0))


def vllm_cases():
    """Through vLLM's own layers, with the schedules that they choose."""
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
        for rows, columns in ((5120, 2048), (200, 176), (8192, 1424)):
            projection = random_projection(1, rows, columns)
            linear = vllm_linear(projection, format=format)
            for tokens in (1, 2, 7, 8, 9, 511, 512, 1021):
                hidden = torch.randn(tokens, columns, dtype=torch.bfloat16)
                poisoned_output(hidden)
                error = relative_error(linear(hidden), hidden.float() @ matrix_of(projection).T)
                yield f"dense {rows} x {columns}, {format}, {tokens} tokens", error


def unequal_scale_cases():
    """On vLLM's own Hopper backends too."""
    shape, tokens = SHAPES["gelu 704"], (1, 77, 600)
    spare_humming_unused_tiles([*tokens, *(count * shape.top_k for count in tokens)])
    layer = RandomLayer(shape, up_over_gate=torch.logspace(-1, 1, shape.experts, base=2, dtype=torch.float32))
    fused = random_projection(3, 1024, 2048)
    matrix = torch.cat([matrix_of(fused, shard) for shard in range(3)])
    for format, backend in itertools.product((MODELOPT, COMPRESSED), ("auto", "marlin", "humming")):
        experts, linear = vllm_experts(layer, backend, format), vllm_linear(fused, backend, format)
        for count in tokens:
            name = f"{backend}, {format}, {count} tokens"
            batch, hidden = layer.batch(count), torch.randn(count, 2048, dtype=torch.bfloat16)
            yield f"unequal experts, {name}", relative_error(experts.forward_modular(*batch), layer.reference(*batch))
            yield f"unequal shards, {name}", relative_error(linear(hidden), hidden.float() @ matrix.T)


if __name__ == "__main__":
    torch.manual_seed(0)
    with building() as config, set_forward_context(None, config), torch.device("cuda"), torch.no_grad():
        init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
        print(json.dumps(dict(kernel_cases()) | dict(vllm_cases()) | dict(unequal_scale_cases())))
