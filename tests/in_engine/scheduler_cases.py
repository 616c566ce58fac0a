"""Runs in an engine, on the fake GPU: vLLM's scheduler under load, with a hash of its KV cache state at every step."""

import collections
import hashlib
import itertools
import json
import random
from unittest import mock

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from serving.in_engine.fake_gpu.layers import call_with_supported_args, engine_config
from serving.in_engine.probes import absent

# Each group's block size and window, and the blocks that they share.
LAYOUTS = {"full": ([(16, None)], 32), "as Gemma's": ([(16, 40), (16, 40), (32, None)], 56)}


def _group(name, block_size, window):
    shape = {"block_size": block_size, "num_kv_heads": 32 // block_size, "head_size": 1, "dtype": torch.bfloat16}
    if hasattr(kv, "FullAttentionSpec"):
        spec = kv.SlidingWindowSpec(**shape, sliding_window=window) if window else kv.FullAttentionSpec(**shape)
        return kv.KVCacheGroupSpec([name], spec)
    manager = (
        managers.SlidingWindowManager.config(sliding_window=window)
        if window
        else managers.FullAttentionManager.config()
    )
    return kv.KVCacheGroup({name: kv.AttentionSpec(**shape)}, manager, block_size)


def _scheduler(layout, caching, is_async):
    groups, blocks = LAYOUTS[layout]
    options = {"max_model_len": 256, "max_num_seqs": 8, "block_size": 16}
    config = engine_config(enable_prefix_caching=caching, async_scheduling=is_async, **options)
    config.cache_config.num_gpu_blocks = blocks
    cache = kv.KVCacheConfig(blocks, [], [_group(f"layer{n}", *group) for n, group in enumerate(groups)])
    block_size, hashed = resolve_kv_cache_block_sizes(cache, config)
    no_grammar = mock.Mock(**{"should_advance.return_value": False})
    scheduler = (AsyncScheduler if is_async else Scheduler)(config, cache, no_grammar, block_size, hashed)
    return scheduler, get_request_block_hasher(hashed, sha256) if caching else None


def _sampled_requests(scheduler, scheduled):
    names = list(scheduled.num_scheduled_tokens)
    return names, [name in scheduler.requests and not scheduler.requests[name].is_prefill_chunk for name in names]


def _state(scheduler, scheduled):
    pool = scheduler.kv_cache_manager.block_pool
    free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
    allocated = (
        [request.block_ids for request in scheduled.scheduled_new_reqs],
        scheduled.scheduled_cached_reqs.new_block_ids,
    )
    return (
        scheduled.num_scheduled_tokens,
        allocated,
        free,
        [(block.ref_cnt, block.block_hash_num_tokens) for block in pool.blocks],
    )


def _history(layout, caching, is_async):
    scheduler, hasher = _scheduler(layout, caching, is_async)
    rng, digest, pending, requests = random.Random(0), hashlib.sha256(), collections.deque(), []
    for step in range(900):
        if step % 12 == 0:
            # Often the start of an earlier conversation, with its answer.
            earlier = list(rng.choice(requests).all_token_ids)[: rng.randrange(150)] if requests else []
            prompt, settings = earlier + rng.choices(range(9), k=rng.randrange(1, 20)), {"ignore_eos": True}
            sampling = SamplingParams(max_tokens=rng.randrange(1, 85), **settings)
            requests.append(Request(str(step), prompt, sampling, None, block_hasher=hasher))
            scheduler.add_request(requests[-1])
        scheduled = scheduler.schedule()
        pending.append((scheduled, *_sampled_requests(scheduler, scheduled)))
        digest.update(repr(_state(scheduler, scheduled)).encode())
        if len(pending) > is_async:
            scheduled, names, sampled = pending.popleft()
            indices, tokens = {name: n for n, name in enumerate(names)}, [[rng.randrange(9)] * one for one in sampled]
            output = call_with_supported_args(
                ModelRunnerOutput, req_ids=names, req_id_to_index=indices, sampled_token_ids=tokens
            )
            scheduler.update_from_output(scheduled, output)
    return {
        "digest": digest.hexdigest(),
        "preemptions": sum(request.num_preemptions for request in requests),
        "tokens": sum(request.num_output_tokens for request in requests),
    }


def histories():
    init_none_hash(sha256)
    cases = itertools.product(LAYOUTS, (False, True), (False, True))
    return absent(json.dumps({str(case): _history(*case) for case in cases}))
