"""vLLM's oneDNN linear kernels, on the oneDNN that PyTorch includes.

Without them vLLM calls `functional.linear`, whose MKL kernels take over twice as long on AMD CPUs.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_handles = itertools.count()
_weights: dict[int, Tensor] = {}


def create_handler(transposed_weight: Tensor, _primitive_cache_size: int) -> int:
    if transposed_weight.dtype != torch.float32:
        # vLLM then keeps the layer's weight, and calls `functional.linear`.
        raise NotImplementedError("Patchbay's CPU platform uses oneDNN for float32 only.")
    handle = next(_handles)
    _weights[handle] = transposed_weight.detach().T
    return handle


def linear(output: Tensor, hidden: Tensor, bias: Tensor | None, handle_tensor: Tensor) -> None:
    handle = int(handle_tensor)
    weight = _weights[handle]
    # Packed on first use, because vLLM also creates a handler for the embedding table, which it never multiplies.
    if not weight.is_mkldnn:
        weight = _weights[handle] = torch.ops.mkldnn._reorder_linear_weight(weight)
    output.copy_(torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], ""))


LINEAR_KERNELS: dict[str, Callable[..., object]] = {
    "create_onednn_mm_handler": create_handler,
    "onednn_mm": linear,
    "release_dnnl_matmul_handler": _weights.pop,
}
