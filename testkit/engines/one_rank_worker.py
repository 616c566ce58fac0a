"""A `--worker-cls` that makes a one-GPU engine the first of eight tensor-parallel ranks. Its answers mean nothing.

The model has that rank's shapes, and each collective is a local copy. So only the first eighth of the vocabulary has
embeddings, and greedy sampling stays within it.
"""

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm
from vllm.v1.worker import gpu_worker

RANKS = 8


class Worker(gpu_worker.Worker):
    def init_device(self):
        super().init_device()
        # The fused all-reduce and norm needs peers. Without its workspace, vLLM calls the two in turn.
        fused_allreduce_gemma_rms_norm.get_fi_ar_workspace = lambda **_: None
        group = get_tp_group()
        group.world_size, group.all_reduce = RANKS, torch.clone
        group.all_gather = lambda tensor, dim=-1: torch.cat([tensor] * RANKS, dim)
