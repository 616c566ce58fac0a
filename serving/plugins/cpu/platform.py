"""vLLM's CPU platform, with PyTorch in place of the compiled kernels that the CUDA wheel lacks."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    # Otherwise the sampler is compiled, which needs a C++ compiler.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        from serving.plugins.cpu.kernels import KERNELS

        for name, kernel in KERNELS.items():
            setattr(torch.ops._C, name, kernel)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        model = vllm_config.model_config
        if model is not None and model.quantization:
            raise ValueError(f"Patchbay's CPU platform cannot run {model.quantization} weights. Serve them on a GPU.")
        if str(vllm_config.cache_config.cache_dtype).startswith("fp8"):
            raise ValueError("Patchbay's CPU platform has no FP8 KV cache. Drop --kv-cache-dtype.")
        super().check_and_update_config(vllm_config)
