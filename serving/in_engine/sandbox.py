"""Keeps the libraries of an engine from leaving a trace. Call these before torch is imported."""

import os
from pathlib import Path

_CACHES = (
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "HF_HOME",
    "HF_MODULES_CACHE",
    "HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
    "XDG_CACHE_HOME",
)


def go_offline() -> None:
    """Enough for work on a real GPU, whose compiled kernels are worth keeping."""
    os.environ.update(
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        PYTHONDONTWRITEBYTECODE="1",  # for the interpreters that libraries start
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )


def isolate(scratch: Path) -> None:
    """For work on a stand-in: what is written goes to `scratch`, nothing is compiled, and the process can fork."""
    go_offline()
    os.environ.update(dict.fromkeys(_CACHES, str(scratch)))
    os.environ.update(
        HUMMING_DISABLE_PARALLEL_BUILD="1",  # else importing it starts compilers
        OMP_NUM_THREADS="1",  # threads do not survive a fork
        OPENBLAS_NUM_THREADS="1",
        VLLM_HAS_FLASHINFER_CUBIN="1",  # as in the official image; else the host's nvcc decides the backend
    )
    # torch asks for the user's name, and a container's user may have none.
    os.environ.setdefault("USER", "patchbay")
