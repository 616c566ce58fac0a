"""PyTorch stubs for the compiled kernels that prepare weights. Stubs for kernels that only reorder data do nothing."""

import flashinfer
import torch
from vllm.model_executor.layers.quantization.utils import fp8_utils


def install():
    flashinfer.nvfp4_block_scale_interleave = torch.flatten
    fp8_utils.transform_sf_into_required_layout = lambda sf, *_, **__: sf
    operators = torch.ops._C
    operators.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
    operators.gptq_marlin_repack = lambda words, size_k, *_: words.reshape(size_k // 16, -1).clone()
    # The Hopper plugin calls this one only to see whether the driver runs Marlin.
    operators.awq_marlin_repack = operators.machete_prepack_B = lambda words, *_: words
    operators.static_scaled_fp8_quant = _static_fp8_quant


def _static_fp8_quant(output, values, scale, *_):
    output.copy_((values.float() / scale).clamp(-448, 448))
