"""Fakes the other ranks with a process group whose collectives do nothing."""

import threading
from typing import Any

import torch.distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import shm_broadcast
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from serving.in_engine import versions
from serving.in_engine.fake_gpu.meta import NotSimulatedError, constant


class Communicator(DeviceCommunicatorBase):
    """Supports only the default all2all backend, which needs no extra library."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            if self.all2all_backend not in ("allgather_reducescatter", "naive"):
                raise NotSimulatedError(f"the all2all backend '{self.all2all_backend}' is not simulated")
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)


def join(rank: int, world_size: int, nodes: int = 1) -> None:
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    new_group = torch.distributed.distributed_c10d.new_group
    torch.distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [nodes == 1] * group.size()
    versions.use_nccl_for_pipeline()
    parallel_state._node_count = constant(1)
    shm_broadcast.MessageQueue.create_from_process_group = constant(None)
    type(current_platform).get_device_communicator_cls = constant(f"{__name__}.Communicator")


def start_worker(config: Any, global_rank: int) -> Any:
    """Returns vLLM's real worker, ready to load its model. `global_rank` spans data-parallel replicas."""
    parallel = config.parallel_config
    parallel.data_parallel_rank, rank = divmod(global_rank, parallel.world_size)
    join(global_rank, parallel.world_size_across_dp, parallel.nnodes)
    worker = WorkerWrapperBase(rpc_rank=0)
    settings = {"vllm_config": config, "rank": rank, "local_rank": 0, "distributed_init_method": "env://"}
    worker.init_worker([settings | {"is_driver_worker": True, "shared_worker_lock": threading.Lock()}])
    worker.init_device()
    return worker
