"""Finds the fastest schedule of the Hopper expert kernels for each shape and batch size.

With an engine's interpreter on a Hopper GPU: python -m benchmarks.hopper.tune OUT.json
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

import torch

from benchmarks.hopper.random_layer import SHAPES, RandomLayer, relative_error
from serving.plugins.hopper.experts import Schedule
from serving.plugins.hopper.runtime import compile_kernel
from serving.plugins.hopper.tiling import Activation, Tiling

BATCHES = (1, 2, 8, 32, 128, 512, 2048, 8192)
ROUTINGS = 8
# By tile width: groups, slabs for each, chunks in a stage, blocks on an SM.
NARROW = [(1, 1, 4, 4), (1, 1, 8, 2), (2, 1, 4, 2), (1, 2, 2, 3), (2, 2, 2, 2), (4, 1, 4, 1)]
MEDIUM = [(1, 1, 2, 3), (2, 1, 2, 2), (2, 2, 2, 1), (4, 1, 2, 1), (3, 2, 2, 1)]
WIDE = [(2, 2, 1, 1), (2, 2, 2, 1), (3, 1, 2, 1)]
FORMS = {8: NARROW, 16: NARROW, 32: MEDIUM, 48: MEDIUM, 80: WIDE, 128: WIDE, 160: WIDE}


def tilings(tokens, activation):
    return [tiling for form in FORMS[tokens] if (tiling := Tiling(tokens, *form)).stages(activation) >= 2]


def microseconds(layer, schedule, batches, output):
    """For one call, by replaying a CUDA graph of several routings, so that L2 does not hold the weights."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for batch in batches:
        layer.forward(schedule, *batch, output)
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / len(batches)


def tune(layer, tokens):
    batches = [layer.batch(tokens) for _ in range(ROUTINGS if tokens < 2048 else 2)]
    expected, output = layer.reference(*batches[0]), torch.empty_like(batches[0][0])
    times = {}

    def measure(schedule):
        if schedule not in times:
            layer.forward(schedule, *batches[0], output.fill_(torch.nan))
            if not (error := relative_error(output, expected)) < 0.01:
                raise AssertionError(f"{schedule} is wrong by {error} at {tokens} tokens of {layer.shape}")
            times[schedule] = microseconds(layer, schedule, batches, output)
        return times[schedule]

    mean = tokens * layer.shape.top_k / layer.shape.experts
    widths = [(width, True) for width in FORMS if min(mean / 2, 128) <= width <= max(8, 4 * mean)]
    for width, sort in widths + [(8, False)] * (mean < 1):
        ups, downs = tilings(width, layer.shape.activation), tilings(width, Activation.NONE)
        # The two projections hardly affect each other, so they are tuned in turn.
        best = min((Schedule(up, downs[0], sort) for up in ups), key=measure)
        min((replace(best, down=down) for down in downs), key=measure)
    return sorted(times.items(), key=lambda item: item[1])


def main(target):
    with ThreadPoolExecutor() as pool:
        preambles = [t.preamble(activation) for activation in Activation for w in FORMS for t in tilings(w, activation)]
        list(pool.map(lambda preamble: compile_kernel("matmul", preamble), preambles))
    torch.cuda.set_stream(torch.cuda.Stream())
    rows = []
    for name, shape in SHAPES.items():
        layer = RandomLayer(shape)
        for tokens in BATCHES:
            ranking = tune(layer, tokens)
            best, took = ranking[0]
            print(f"{name} {tokens}: {took:.1f} us {astuple(best)}", flush=True)
            print(*(f"  {time:.1f} {astuple(schedule)}" for schedule, time in ranking), sep="\n", file=sys.stderr)
            rows.append(
                {"width": shape.width, "hidden": shape.hidden, "experts": shape.experts, "pairs": tokens * shape.top_k}
                | {"up": astuple(best.up), "down": astuple(best.down), "sort": best.sort}
            )
            target.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        del layer
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
