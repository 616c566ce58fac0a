"""The `vllm.nvfp4_step` entry point. Every model on every platform passes here, so it imports little."""

from typing import Any
from weakref import WeakKeyDictionary

from vllm import envs

from serving.plugins.hopper import on_hopper

NAME = "HopperFusedLayers"
# Not an attribute of the decoder, which torch.compile would try to store.
FUSED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def run_step(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """The result of the call, or None to leave it to vLLM. The first call, which profiles memory, loads the kernels."""
    if decoder not in FUSED:
        FUSED[decoder] = _fuse(decoder)
    return FUSED[decoder] and FUSED[decoder](decoder, *args, **kwargs)


def _fuse(decoder: Any) -> Any:
    if NAME in envs.VLLM_DISABLED_KERNELS or not on_hopper():
        return None
    from serving.plugins.hopper.step.vllm_decoder import fuse

    return fuse(decoder)
