"""Finds the fastest schedule of the Hopper expert kernels for each shape and each large batch in BF16.

With an engine's interpreter on a Hopper GPU: python -m benchmarks.hopper.tune
"""

import sys
from dataclasses import astuple, replace
from functools import partial

import torch

from benchmarks.hopper.timing import microseconds, use_gpu
from serving.plugins.hopper.experts import compile_matmuls
from serving.plugins.hopper.paths import BOUND_BY_MEMORY
from serving.plugins.hopper.schedules import Ladder, Schedule, write_table
from serving.plugins.hopper.tiling import Activation, Tiling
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

    def measure(schedule):
        if schedule not in times:
            layer.forward(schedule, *batches[0], output.fill_(torch.nan))
            if not (error := relative_error(output, expected)) < 0.01:
                raise AssertionError(f"{schedule} is wrong by {error} at {tokens} tokens of {layer.shape}")
            times[schedule] = microseconds([partial(layer.forward, schedule, *batch, output) for batch in batches])
        return times[schedule]

    mean = tokens * layer.shape.top_k / layer.shape.experts
    for width in (width for width in FORMS if min(mean / 2, 128) <= width <= 4 * mean):
        ups, downs = tilings(width, layer.shape.activation), tilings(width, Activation.NONE)
        # The two projections hardly affect each other, so they are tuned in turn.
        best = min((Schedule(up, downs[0]) for up in ups), key=measure)
        min((replace(best, down=down) for down in downs), key=measure)
    return sorted(times.items(), key=lambda item: item[1])


def main():
    compile_matmuls((t, activation) for activation in Activation for w in FORMS for t in tilings(w, activation))
    use_gpu()
    ladders = []
    for name, shape in SHAPES.items():
        layer, rungs = PackedLayer(shape), {}
        for tokens in (n for n in BATCHES if n * shape.top_k / shape.experts > max(BOUND_BY_MEMORY)):
            ranking = tune(layer, tokens)
            best, took = ranking[0]
            print(f"{name} {tokens}: {took:.1f} us {astuple(best)}", flush=True)
            print(*(f"  {time:.1f} {astuple(schedule)}" for schedule, time in ranking), sep="\n", file=sys.stderr)
            rungs[tokens * shape.top_k / shape.experts] = best
        ladders.append(Ladder(shape.width, shape.hidden, shape.activation.gated, rungs))
        del layer
        torch.cuda.empty_cache()
    write_table(ladders)


if __name__ == "__main__":
    main()
