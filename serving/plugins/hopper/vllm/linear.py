"""The `vllm.nvfp4_linear` entry point: dense NVFP4 layers.

They keep Marlin's layout, and use its kernel for shapes that Patchbay's GEMV and GEMM do not support. A large batch
dequantizes the layer into a temporary, in BF16 for cuBLAS or in FP8 for CUTLASS. An LM head is never dequantized: its
temporary would take up to gigabytes of a GPU that the KV cache has filled, and FP8 would make prompt log-probabilities
differ from sampled ones.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm._custom_ops import awq_marlin_repack, cutlass_scaled_mm, scaled_fp8_quant
from vllm.model_executor.kernels.linear.nvfp4.marlin import MarlinNvFp4LinearKernel
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import apply_fp4_marlin_linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op

from serving.plugins.hopper.layers.linear import UncompiledLinearKernel
from serving.plugins.hopper.ops.linear import nvfp4_gemm, nvfp4_gemv
from serving.plugins.hopper.ops.linear.marlin_layout import FP8_FACTOR, dequantize_marlin
from serving.plugins.hopper.precision import fp8_prefill
from serving.plugins.hopper.vllm.compat import logger, on_hopper

MIN_GEMM_TOKENS = 5
MIN_DEQUANTIZE_TOKENS = 512
MIN_FP8_TOKENS = 1024


def _fp8_linear(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int) -> Tensor:
    columns = x.shape[-1]
    matrix = dequantize_marlin(words, scales, global_scale, x.new_empty(rows, columns, dtype=torch.float8_e4m3fn))
    quantized, token_scales = scaled_fp8_quant(x.reshape(-1, columns).contiguous(), use_per_token_if_dynamic=True)
    product: Tensor = cutlass_scaled_mm(quantized, matrix.T, token_scales, global_scale.view(1) * FP8_FACTOR, x.dtype)
    return product.view(*x.shape[:-1], rows)


def _uses_fp8(rows: int) -> bool:
    # Read on each call: an argument would be kept in vLLM's compile cache, and outlive a change of the variable.
    return rows % 16 == 0 and fp8_prefill(os.environ)


def _nvfp4_linear(x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int, is_head: bool) -> Tensor:
    columns = x.shape[-1]
    # For every batch size: vLLM allocates a stream's locks only in its warm-up, which may never reach Marlin.
    workspace = marlin_utils.get_marlin_workspace(x.device)
    for op in (nvfp4_gemv, nvfp4_gemm) if x.numel() < MIN_GEMM_TOKENS * columns else (nvfp4_gemm, nvfp4_gemv):
        if op.is_preferred(x, rows):
            return op.run(x, words, scales, global_scale, rows)
    if is_head and nvfp4_gemm.supports(x, rows):
        return nvfp4_gemm.run(x, words, scales, global_scale, rows)
    if is_head or x.numel() < MIN_DEQUANTIZE_TOKENS * columns:
        return apply_fp4_marlin_linear(x, words, scales, global_scale, workspace, rows, columns).contiguous()
    if x.numel() >= MIN_FP8_TOKENS * columns and _uses_fp8(rows):
        return _fp8_linear(x, words, scales, global_scale, rows)
    return functional.linear(x, dequantize_marlin(words, scales, global_scale, x.new_empty(rows, columns)))


def _nvfp4_linear_fake(
    x: Tensor, words: Tensor, scales: Tensor, global_scale: Tensor, rows: int, is_head: bool
) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows)


# A custom op, since torch.compile would trace one side of the branch and use it for every batch size.
direct_register_custom_op("patchbay_nvfp4_linear", _nvfp4_linear, fake_impl=_nvfp4_linear_fake)


@cache
def _driver_runs_marlin() -> bool:
    """A wheel has Marlin for Hopper only as PTX, which a driver older than the wheel's CUDA cannot compile."""
    try:
        words = torch.zeros(16, 8, dtype=torch.int32, device=current_platform.device_type)
        # The operator does not check its launch, so the next one reports the error.
        awq_marlin_repack(words, size_k=16, size_n=64, num_bits=4).add_(1)
    except RuntimeError as error:
        if "PTX" in str(error):
            logger.warning("This NVIDIA driver is too old for vLLM's Marlin, so dense NVFP4 layers get a stock kernel.")
            return False
    return True


class HopperNvFp4LinearKernel(MarlinNvFp4LinearKernel, UncompiledLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        if not on_hopper():
            return False, "needs a Hopper GPU"
        return (True, None) if _driver_runs_marlin() else (False, "needs a newer NVIDIA driver")

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if layer.params_dtype == torch.bfloat16:
            # Compiles the kernels now, and not in the first batch that needs them.
            nvfp4_gemv.load(layer.weight_scale)
            nvfp4_gemm.load()
            rows, columns = layer.output_size_per_partition, layer.input_size_per_partition
            for dtype in () if _is_head(layer) else (torch.bfloat16, torch.float8_e4m3fn)[: 1 + _uses_fp8(rows)]:
                dequantize_marlin(*_weights(layer), layer.weight.new_empty(rows, columns, dtype=dtype))
            logger.info_once("Dense NVFP4 layers run on Patchbay's Hopper kernels.")

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # Marlin keeps a bias in an order of its own, and the global scale in another form for float16.
        if bias is not None or x.dtype != torch.bfloat16:
            return super().apply_weights(layer, x, bias)
        rows = layer.output_size_per_partition
        return torch.ops.vllm.patchbay_nvfp4_linear(x, *_weights(layer), rows, _is_head(layer))


def _is_head(layer: Any) -> bool:
    return isinstance(layer, VocabParallelEmbedding)


def _weights(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.weight, layer.weight_scale, layer.weight_global_scale
