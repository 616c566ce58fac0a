"""Quick checks that reject a launch on which vLLM would fail much later, with a stack trace."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from serving.catalog.flags import parse_flags
from serving.engine.checkpoints.hub import Hub, is_hub_id, is_on
from serving.engine.checkpoints.revisions import known_commit
from serving.engine.drivers import check_driver
from serving.engine.launch import Launch
from serving.errors import EngineError, UsageError

SHARED_MEMORY = Path("/dev/shm")

_MIB = 2**20
# vLLM has a queue of up to 240 MiB for the scheduler and one for each worker, and NCCL adds its buffers.
_SHARED_MIB_PER_PROCESS = 256
_SHARED_MIB_FOR_STAGES = 1024


def check_host(launch: Launch, environment: Mapping[str, str]) -> None:
    """Raise EngineError for an old driver, a small /dev/shm, or a checkpoint that cannot be downloaded."""
    environment = {**environment, **launch.plan.env}
    check_driver(launch, environment)
    _check_shared_memory(launch)
    _check_hub_access(launch, environment)


def check_launch(launch: Launch) -> None:
    """Validate the launch of an engine that Patchbay must connect to. Includes `check_host`."""
    launch.check()
    check_host(launch, os.environ)
    plan = launch.plan
    if taken := {"host", "port", "uds", "api-key"} & {flag.name for flag in parse_flags(plan.flags)}:
        raise UsageError(
            f"--{taken.pop()} would cut Patchbay off from its engine. Put --host and --port before the `--`, "
            "and keys in PATCHBAY_API_KEYS."
        )
    if plan.name not in plan.served_names:
        raise UsageError(f"--served-model-name must include '{plan.name}', the name under which the gateway lists it.")


def _check_shared_memory(launch: Launch) -> None:
    plan = launch.plan
    needed = _SHARED_MIB_PER_PROCESS * (plan.gpu_count // plan.nodes + 1) if plan.gpu_count > 1 else 0
    if plan.engine == "omni":
        needed = max(needed, _SHARED_MIB_FOR_STAGES)
    if not SHARED_MEMORY.is_dir():
        return
    usage = shutil.disk_usage(SHARED_MEMORY)
    # A tmpfs with no limit reports a size of 0.
    if usage.total and usage.free < needed * _MIB:
        raise EngineError(
            f"{SHARED_MEMORY} has {usage.free // _MIB} MiB free, and the processes of '{plan.name}' need at least "
            f"{needed} MiB. Give `docker run` --shm-size=16g, or mount an emptyDir with medium: Memory there."
        )


def _check_hub_access(launch: Launch, environment: Mapping[str, str]) -> None:
    checkpoint, revision = launch.plan.checkpoint, launch.plan.revision or "main"
    flags = {flag.name for flag in parse_flags(launch.plan.flags)}
    fetched_otherwise = is_on(environment.get("VLLM_USE_MODELSCOPE")) or flags & {"hf-token", "hf-config-path"}
    if fetched_otherwise or not is_hub_id(checkpoint):
        return
    revision = known_commit(checkpoint, revision, Hub.of(launch.plan)) or revision
    # huggingface_hub reads its variables once, on import, and a recipe may set them.
    command = [sys.executable, "-P", str(Path(__file__).with_name("hub_access.py")), checkpoint, revision]
    if problem := subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout:
        raise EngineError(problem.strip())
