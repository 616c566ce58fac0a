"""Imported by an engine's worker: records which kernels each step takes, in the folder that RECORDS names."""

import json
import os
from pathlib import Path

import torch

from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from serving.plugins.hopper.ops.attention.qk_norm_rope import QkNormRope

FOLDER = Path(os.environ["RECORDS"])
_captured = []


def _record(**event):
    with (FOLDER / "steps.jsonl").open("a") as file:
        print(json.dumps(event), file=file)


def after(owner, name):
    """The decorated function sees each call's result, and then its arguments."""

    def install(watch):
        method = getattr(owner, name)

        def watched(*arguments, **options):
            result = method(*arguments, **options)
            watch(result, *arguments)
            return result

        setattr(owner, name, watched)

    return install


@after(QkNormRope, "run")
def _wrote_cache(queries, _op, _qkv, _positions, _cos_sin, _weights, cache, *_):
    if not torch.cuda.is_current_stream_capturing():
        _record(kind="fused", rows=len(queries), scales=[round(float(scale), 6) for scale in cache[1:]])


@after(DecodeAttention, "run")
def _attended(output, *_):
    if torch.cuda.is_current_stream_capturing():
        _captured.append(len(output))


@after(torch.cuda.CUDAGraph, "capture_end")
def _ended(_result, graph):
    graph.fused_rows = max(_captured, default=0)
    _captured.clear()


@after(torch.cuda.CUDAGraph, "replay")
def _replayed(_result, graph):
    rows = getattr(graph, "fused_rows", 0)
    _record(kind="fused graph" if rows else "other graph", rows=rows)


class Extension:
    def watch_dense_layers(self):
        """From now on, records the memory that each dense NVFP4 layer takes beside its result."""
        from serving.plugins.hopper.vllm.linear import HopperNvFp4LinearKernel

        apply = HopperNvFp4LinearKernel.apply_weights

        def measured(*arguments, **options):
            torch.cuda.reset_peak_memory_stats()
            result = apply(*arguments, **options)
            temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            _record(kind="dense", rows=len(result), temporary=temporary)
            return result

        HopperNvFp4LinearKernel.apply_weights = measured

    def free_share(self):
        free, total = torch.cuda.mem_get_info()
        return [free / total]
