"""A `--worker-cls` for ranks that share one GPU. It is for testing correctness, not speed."""

import os

import torch
import torch.distributed as dist
from vllm.distributed import get_tp_group
from vllm.v1.worker import gpu_worker


class HostCollectives:
    """Tensor parallelism's collectives over Gloo.

    Processes time-slice a GPU, and NCCL spins through each slice while it waits, so one all-reduce of eight ranks
    can take 200 ms. These collectives wait on the CPU, and cannot be captured in a CUDA graph.
    """

    def __init__(self, group):
        self._group = group

    def all_reduce(self, tensor):
        total = tensor.to("cpu", torch.float32, copy=True).contiguous()
        dist.all_reduce(total, group=self._group.cpu_group)
        return total.to(tensor)

    def all_gather(self, tensor, dim=-1):
        whole = torch.zeros(self._group.world_size, *tensor.shape, dtype=tensor.dtype, device="cpu")
        whole[self._group.rank_in_group] = tensor
        # As a sum of bytes, which is exact for every type.
        dist.all_reduce(whole.flatten().view(torch.uint8), group=self._group.cpu_group)
        return torch.cat(whole.to(tensor.device).unbind(), dim)

    def reduce_scatter(self, tensor, dim=-1):
        return self.all_reduce(tensor).chunk(self._group.world_size, dim)[self._group.rank_in_group].contiguous()


class Worker(gpu_worker.Worker):
    def init_device(self):
        from vllm.distributed.device_communicators import flashinfer_all_reduce

        # GLM calls FlashInfer's fused all-reduce whatever the flags say, and that needs multicast between GPUs.
        flashinfer_all_reduce._fi_ar_workspace_failed = flashinfer_all_reduce._fi_ar_quant_workspace_failed = True
        gpu = int(os.environ["CUDA_VISIBLE_DEVICES"])
        self.parallel_config.assigned_physical_gpu_ids = [gpu] * self.parallel_config.local_world_size
        super().init_device()
        if os.environ.get("VLLM_DISABLE_PYNCCL") == "1":
            group = get_tp_group()
            for name in ("all_reduce", "all_gather", "reduce_scatter"):
                setattr(group.device_communicator, name, getattr(HostCollectives(group), name))
