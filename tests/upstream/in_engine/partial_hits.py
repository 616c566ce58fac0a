"""Nemotron-3's scheduler with --prefix-match-unit, when two requests resume from the same position in one step."""

from unittest import mock

import torch
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from serving.in_engine.fake_gpu.layers import worker_context

UNIT = 16
BLOCKS = 256  # enough that none is used twice


def _scheduler(config):
    with worker_context(config), torch.device("meta"):
        initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
    groups = [
        KVCacheGroup({name: each.spec}, each.manager_config, each.spec.block_size) for name, each in layers.items()
    ]
    retention = config.cache_config.prefix_cache_retention_interval
    cache = KVCacheConfig(BLOCKS, [], groups, prefix_cache_retention_interval=retention)
    config.cache_config.num_gpu_blocks = BLOCKS
    sizes = resolve_kv_cache_block_sizes(cache, config)
    return config.scheduler_config.get_scheduler_cls()(config, cache, mock.Mock(), *sizes)


def _steps(scheduler, prompts):
    """Runs these prompts to their first token. Yields each step's scheduler output."""
    hasher = get_request_block_hasher(UNIT, sha256)
    for name, prompt in prompts.items():
        scheduler.add_request(Request(name, prompt, SamplingParams(max_tokens=1), None, block_hasher=hasher))
    for _ in range(10):
        plan = scheduler.schedule()
        names = list(plan.num_scheduled_tokens)
        yield plan
        tokens = [[] if scheduler.requests[name].is_prefill_chunk else [0] for name in names]
        scheduler.update_from_output(plan, ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens))


def observe(recipes):
    config = recipes.config("nemotron-3", f"--prefix-match-unit={UNIT}", "--enforce-eager")
    init_none_hash(sha256)
    scheduler, block = _scheduler(config), config.cache_config.block_size
    # The first leaves a Mamba state inside a block. The second completes that block, and the third shares all of it.
    start = [1] * (block - 2 * UNIT + 1)
    shared = start + [2] * 3 * UNIT
    arrivals = ({"first": start}, {"second": shared + [3] * 2 * UNIT, "third": shared + [4] * 2 * UNIT})
    pool, filled, unfilled, hits = scheduler.kv_cache_manager.block_pool, set(), [], {}
    for prompts in arrivals:
        for plan in _steps(scheduler, prompts):
            hits |= {new.req_id: new.num_computed_tokens % block > 0 for new in plan.scheduled_new_reqs}
            # Copies are made before the forward pass.
            unfilled += [
                copy.src_block_id for copy in plan.kv_cache_block_copies or () if copy.src_block_id not in filled
            ]
            filled |= {each.block_id for each in pool.blocks if each.ref_cnt or each.block_hash}
    return {"unfilled sources": unfilled, "hits inside a block": hits}
