"""Finds the fastest GEMM config of the Hopper expert kernels for each shape and each large batch in BF16.

With an engine's interpreter on a Hopper GPU: python -m benchmarks.hopper.tune
"""

import sys
from dataclasses import astuple, replace
from functools import partial

import torch

from benchmarks.hopper.timing import microseconds, use_gpu
from serving.plugins.hopper.jit.launch import compile_kernels
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.dispatch import MEMORY_BOUND_CONFIGS
from serving.plugins.hopper.ops.moe.gemm import gemm_kernel
from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling
from serving.plugins.hopper.ops.moe.tuned_configs import TunedConfigs, write_table
from testkit.layers.random_layer import SHAPES, PackedLayer, relative_error

BATCHES = (1024, 2048, 8192)
# Several routings in turn, so that L2 does not hold the weights.
ROUTINGS = 8
# By tile width: groups, slabs for each, chunks in a stage, blocks on an SM.
WIDE = [(2, 2, 1, 1), (2, 2, 2, 1), (3, 1, 2, 1)]
FORMS = {
    80: [*WIDE, (4, 1, 2, 1)],
    128: WIDE,
    160: WIDE,
}


def tilings(tokens, activation):
    return [tiling for form in FORMS[tokens] if (tiling := Tiling(tokens, *form)).stages(activation) >= 2]


def tune(layer, tokens):
    batches = [layer.batch(tokens) for _ in range(ROUTINGS if tokens < 2048 else 2)]
    expected, output = layer.reference(*batches[0]), torch.empty_like(batches[0][0])
    times = {}

    def measure(config):
        if config not in times:
            layer.forward(config, *batches[0], output.fill_(torch.nan))
            if not (error := relative_error(output, expected)) < 0.01:
                raise AssertionError(f"{config} is wrong by {error} at {tokens} tokens of {layer.shape}")
            times[config] = microseconds([partial(layer.forward, config, *batch, output) for batch in batches])
        return times[config]

    mean = tokens * layer.shape.top_k / layer.shape.experts
    for width in (width for width in FORMS if min(mean / 2, 128) <= width <= 4 * mean):
        ups, downs = tilings(width, layer.shape.activation), tilings(width, Activation.NONE)
        # The two projections hardly affect each other, so they are tuned in turn.
        best = min((GemmConfig(up, downs[0]) for up in ups), key=measure)
        min((replace(best, down=down) for down in downs), key=measure)
    return sorted(times.items(), key=lambda item: item[1])


def main():
    compile_kernels(
        gemm_kernel(t, activation) for activation in Activation for w in FORMS for t in tilings(w, activation)
    )
    use_gpu()
    table = []
    for name, shape in SHAPES.items():
        layer, best_configs = PackedLayer(shape), {}
        for tokens in (n for n in BATCHES if n * shape.top_k / shape.experts > max(MEMORY_BOUND_CONFIGS)):
            ranking = tune(layer, tokens)
            best, took = ranking[0]
            print(f"{name} {tokens}: {took:.1f} us {astuple(best)}", flush=True)
            print(*(f"  {time:.1f} {astuple(config)}" for config, time in ranking), sep="\n", file=sys.stderr)
            best_configs[tokens * shape.top_k / shape.experts] = best
        table.append(TunedConfigs(shape.width, shape.hidden, shape.activation.gated, best_configs))
        del layer
        torch.cuda.empty_cache()
    write_table(table)


if __name__ == "__main__":
    main()
