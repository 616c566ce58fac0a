"""Measures GPU time, excluding host overhead."""

import statistics

import torch

REPLAYS = 7


def microseconds(calls):
    """Returns the time per call, as the median over replays of one CUDA graph of all calls. Needs `use_gpu`."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    # Each graph has a pool of memory, which would otherwise outlive it.
    del graph
    torch.cuda.empty_cache()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / len(calls)


def use_gpu():
    torch.set_default_device("cuda")
    # A graph cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
