"""How an engine's decoded tokens are distributed over its experts."""

import statistics
from collections import Counter

from benchmarks.hopper.workloads import run

BATCHES = (8, 32, 256)
# More than the largest CUDA graph holds, since a router inside one cannot be observed.
TOKENS = 2048


def distinct_share(outputs):
    """The fraction of distinct last tokens. It is near 0 if the streams converged, or the logits are not finite."""
    return round(len({tokens[-1] for tokens in outputs}) / len(outputs), 2)


def summary(experts, layers):
    """`layers` has each token's experts. The figures are means over the layers."""

    def touched(size):
        batches = (layer[first : first + size] for layer in layers for first in range(0, len(layer) - size + 1, size))
        return round(statistics.fmean(len(set().union(*batch)) for batch in batches), 1)

    loads = [Counter(expert for token in layer for expert in token) for layer in layers]
    return {
        "experts": experts,
        "touched": {str(size): touched(size) for size in BATCHES},
        "busiest": round(statistics.fmean(max(load.values()) * experts / load.total() for load in loads), 1),
    }


def routing_stats(engine, outputs):
    """Sends the streams' last tokens, in step order, as one prompt, and summarizes its routing.

    Returns None if the routers could not be observed, as under a flag that gives so large a batch a CUDA graph.
    """
    prompt = [token for step in zip(*outputs, strict=True) for token in step][-TOKENS:]
    engine.call_worker("watch_routers")
    run(engine.port, [prompt], 1)
    seen = engine.call_worker("routed_experts")
    return summary(**seen) if all(len(layer) == len(prompt) for layer in seen["layers"]) else None
