"""Stops an engine's libraries from using the network or leaving files. Call these before importing torch."""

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
    """Turn off network access and telemetry. Caches stay in place, since kernels compiled on a real GPU are reused."""
    os.environ.update(
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        PYTHONDONTWRITEBYTECODE="1",  # for the interpreters that libraries start
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )


def isolate(scratch: Path) -> None:
    """Prepare for work on a fake GPU: go offline, put caches in `scratch`, compile nothing, and stay safe to fork."""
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
