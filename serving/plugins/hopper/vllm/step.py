"""The `vllm.nvfp4_step` entry point. vLLM calls it for every model on every platform, so it imports little."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm import envs

from serving.plugins.hopper.vllm.compat import on_hopper

KERNEL_NAME = "HopperFusedLayers"
# Not an attribute of the decoder, which torch.compile would try to serialize.
FUSED_DECODERS: WeakKeyDictionary[Any, Callable[..., Any] | None] = WeakKeyDictionary()


def run_step(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the output of a decoder, or of one module that a patch offers, or None to leave the step to vLLM.

    The first call, in which vLLM profiles memory, chooses the fused layers and loads their kernels.
    """
    if decoder not in FUSED_DECODERS:
        FUSED_DECODERS[decoder] = _fuse(decoder)
    fused = FUSED_DECODERS[decoder]
    return None if fused is None else fused(decoder, *args, **kwargs)


def _fuse(decoder: Any) -> Callable[..., Any] | None:
    if KERNEL_NAME in envs.VLLM_DISABLED_KERNELS or not on_hopper():
        return None
    from serving.plugins.hopper.models.base import class_name
    from serving.plugins.hopper.models.decoder import fuse_decoder
    from serving.plugins.hopper.models.modules import MODULES, fuse_module

    return fuse_module(decoder) if class_name(decoder) in MODULES else fuse_decoder(decoder)
