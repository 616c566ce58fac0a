"""How a layer rejects a vLLM module that it cannot reproduce."""

import torch
from torch import Tensor


class UnsupportedLayerError(Exception):
    """The message names the unsupported feature, and completes the phrase "do not support ..."."""


def require(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedLayerError(feature)


def require_bf16(*tensors: Tensor) -> None:
    supported = all(tensor.dtype == torch.bfloat16 and tensor.is_contiguous() for tensor in tensors)
    require(supported, "weights that are not contiguous BF16")
