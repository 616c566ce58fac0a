"""The target image, whatever this host has."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serving.in_engine.stand_ins.meta import StandInGapError

# What the target may lack, and the modules that vLLM looks for.
LIBRARIES = {
    "flashinfer": ("flashinfer",),
    "cutlass-dsl": ("cutlass",),
    "deep-gemm": ("deep_gemm", "vllm.third_party.deep_gemm"),
    "flash-attn-2": ("vllm.vllm_flash_attn._vllm_fa2_C",),
    "flash-attn-3": ("vllm.vllm_flash_attn._vllm_fa3_C",),
    "flashmla": ("vllm._flashmla_C", "vllm._flashmla_extension_C"),
    "humming": ("humming",),
}
_CACHES = (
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


def install(scratch: Path, without: Iterable[str]) -> None:
    """Call before torch is imported."""
    os.environ.update(dict.fromkeys(_CACHES, str(scratch)))
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HUMMING_DISABLE_PARALLEL_BUILD="1",  # else importing it starts a compiler
        OMP_NUM_THREADS="1",  # threads do not survive a fork
        OPENBLAS_NUM_THREADS="1",
        VLLM_HAS_FLASHINFER_CUBIN="1",  # else vLLM takes FlashInfer for absent on a host without nvcc
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    # torch asks for the user's name, and a container's user may have none.
    os.environ.setdefault("USER", "patchbay")
    for module in (module for library in without for module in LIBRARIES[library]):
        sys.modules[module] = None  # type: ignore[assignment]
    sys.addaudithook(_refuse_network)


def _refuse_network(event: str, _: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        raise StandInGapError("the dry load opens no connection")
