"""Run by an engine's interpreter: Patchbay's decode attention beside FlashAttention 3, as JSON."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from benchmarks.hopper.timing import microseconds, use_gpu
from serving.plugins.hopper.ops.attention.decode import DecodeAttention
from testkit.layers.attention_inputs import attention_batch
from testkit.layers.random_layer import frobenius_error

LAYERS = {
    "qwen3-omni, BF16": DecodeAttention(128, 32, 4, 128**-0.5),
    "gemma-4's windows, FP8": DecodeAttention(256, 16, 8, 256**-0.5, fp8=True, window=1024),
}
CONTEXTS = {
    "1 of 256": [256],
    "1 of 65,536": [65_536],
    "8 of 8,192": [8192] * 8,
    "64 of 1,150": [1150] * 64,
    "256 of 190": [190] * 256,
    "127 of 100 and 1 of 65,536": [100] * 127 + [65_536],
}
# So that the L2 cache does not hold the tokens. PAGE and MAX_SPLITS are vLLM's defaults.
COPIES, PAGE, MAX_SPLITS = 6, 16, 32


def flash_attention(op, starts, lengths, queries, block_table):
    """Returns a function that runs FlashAttention on a cache, as vLLM does in a CUDA graph."""
    dtype = torch.float8_e4m3fn if op.fp8 else torch.bfloat16
    shared = {"max_seqlen_q": 1, "max_seqlen_k": block_table.shape[1] * PAGE, "cu_seqlens_q": starts, "causal": True}
    shared |= {"window_size": (op.window - 1, 0 if op.window else -1), "num_splits": MAX_SPLITS}
    shape = {"num_heads_q": op.num_heads, "num_heads_kv": op.num_kv_heads, "headdim": op.head_size, "page_size": PAGE}
    plan = get_scheduler_metadata(len(lengths), cache_seqlens=lengths, qkv_dtype=dtype, **shape, **shared)
    shared |= {"seqused_k": lengths, "block_table": block_table, "scheduler_metadata": plan, "softmax_scale": op.scale}
    queries, output = queries.to(dtype), torch.empty_like(queries)

    def call(cache):
        keys, values = cache.pages.view(dtype).transpose(1, 2).chunk(2, -1)
        scales = [scale.expand(len(lengths), op.num_kv_heads) if op.fp8 else None for scale in cache[1:]]
        flash_attn_varlen_func(
            queries, keys, values, out=output, k_descale=scales[0], v_descale=scales[1], fa_version=3, **shared
        )
        return output.flatten(1)

    return call


def measure(op, contexts):
    starts, lengths, queries, cache, block_table = attention_batch(op, [(1, each) for each in contexts], PAGE)
    queries, plan = queries[: len(contexts)], op.plan(starts, lengths, len(contexts))
    # FlashAttention reads whole tiles, so nothing may be NaN.
    cache.pages.view(torch.int8).masked_fill_(cache.pages.view(torch.int8) == -1, 0)
    caches = [cache._replace(pages=cache.pages.clone()) for _ in range(COPIES)]
    calls = {
        "patchbay": lambda cache: op.run(plan, queries, cache, block_table),
        "stock": flash_attention(op, starts, lengths, queries, block_table),
    }
    ours, theirs = (call(cache).float() for call in calls.values())
    times = {name: round(microseconds([partial(call, each) for each in caches]), 1) for name, call in calls.items()}
    return times | {"difference": round(frobenius_error(ours, theirs), 4)}


if __name__ == "__main__":
    use_gpu()
    cells = [
        {"layer": layer, "contexts": title, **measure(op, contexts)}
        for layer, op in LAYERS.items()
        for title, contexts in CONTEXTS.items()
    ]
    Path(sys.argv[1]).write_text(json.dumps(cells))
