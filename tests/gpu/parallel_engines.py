"""Starts a recipe's parallel layout: on as many GPUs where the host has them, and otherwise all on the first."""

import contextlib
import os
from pathlib import Path

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.engine.hardware import visible_devices
from serving.engine.launch import Launch
from serving.engine.ports import LOOPBACK, reserved_port
from serving.engine.processes import ProcessGroup
from serving.environments.builder import engine_python
from testkit.engines.cpu import Engine

ROOT = Path(__file__).parents[2]
# NCCL runs up to this many tensor-parallel ranks on one GPU. Larger groups use `HostCollectives`.
MAX_NCCL_RANKS_PER_GPU = 2
_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": LOOPBACK}
# NCCL 2.30's multi-rank mode, with few enough channels for it. The other all-reduce backends need peer GPUs.
_SHARED_GPU_ENV = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_MAX_CTAS": "2",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    **dict.fromkeys(("NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_RAS_ENABLE"), "0"),
    "NCCL_IB_DISABLE": "1",
    # GLM shards a long prefill by token, through symmetric memory.
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    **dict.fromkeys(("VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER"), "0"),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "600",
}
_SHARED_GPU_FLAGS = [
    "--worker-cls",
    "tests.gpu.in_engine.shared_gpu_worker.Worker",
    "--distributed-executor-backend",
    "mp",
]
_SHARED_GPU_FLAGS += ["--disable-custom-all-reduce", "--compilation-config.pass_config.fuse_allreduce_rms", "false"]


@contextlib.contextmanager
def parallel_engine(folder, recipe_file, first_on_path=()):
    """Start each node as `patchbay serve` would, without its GPU count check. Yields the first node's engine."""
    recipe, python, gpus = load_recipe(str(recipe_file)), engine_python(), visible_devices(os.environ)
    [layout] = recipe.gpus["h200"]
    flags, environment = [], os.environ | _ON_LOOPBACK
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*first_on_path, ROOT]))
    if shared := len(gpus) < layout.count:
        flags, environment = [*_SHARED_GPU_FLAGS], environment | _SHARED_GPU_ENV
        if layout.per_node > MAX_NCCL_RANKS_PER_GPU:
            flags, environment = [*flags, "--enforce-eager"], environment | {"VLLM_DISABLE_PYNCCL": "1"}
    with contextlib.ExitStack() as stack:
        port, master_port = (stack.enter_context(reserved_port()) for _ in range(2))
        flags += ["--master-port", str(master_port)] * (layout.nodes > 1)
        plan = plan_launch(recipe, find_gpu("h200"), Overrides(flags=flags))
        for node in reversed(range(layout.nodes)):
            devices = gpus[:1] if shared else gpus[node * layout.per_node :][: layout.per_node]
            launch = Launch(plan=plan, devices=devices, host=LOOPBACK, port=port, node_rank=node, leader=LOOPBACK)
            start = launch.command(python), launch.environment(python, environment)
            if node:
                stack.enter_context(ProcessGroup(*start, folder / f"node-{node}.log"))
        engine = Engine(folder / "engine.log", port, *start)
        with engine.process:
            yield engine
