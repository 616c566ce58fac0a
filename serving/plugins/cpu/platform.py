"""vLLM's CPU platform, with PyTorch in place of the compiled kernels that the CUDA wheel lacks."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# vLLM adds the model's EOS token ids to a request's stop token ids after the platform has validated them.
_RESERVED_EOS_TOKEN_IDS = 16


class _CommonPlatform(CpuPlatform):
    # Otherwise the sampler is compiled, which needs a C++ compiler.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        from serving.plugins.cpu.kernels import KERNELS
        from serving.plugins.cpu.linear_kernels import HAS_ONEDNN, LINEAR_KERNELS
        from serving.plugins.cpu.runner_kernels import RUNNER_KERNELS
        from serving.plugins.cpu.sampling_kernels import SAMPLING_KERNELS

        kernels = KERNELS | RUNNER_KERNELS | SAMPLING_KERNELS | (LINEAR_KERNELS if HAS_ONEDNN else {})
        for name, kernel in kernels.items():
            setattr(torch.ops._C, name, kernel)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if (model := vllm_config.model_config) is not None:
            _require_runnable(model)
        if str(vllm_config.cache_config.cache_dtype).startswith("fp8"):
            raise ValueError("Patchbay's CPU platform has no FP8 KV cache. Drop --kv-cache-dtype.")
        super().check_and_update_config(vllm_config)


class _V1RunnerPlatform(_CommonPlatform):
    """For the releases that use the V1 model runner on a CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Replace vLLM's slot mapping for CPUs, whose parameters do not match those of the Triton kernel."""
        from vllm.triton_utils.dispatcher import register_kernels

        from serving.plugins.cpu.kernels import triton_slot_mapping

        super().register_triton_kernel_overrides()
        register_kernels({"vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel": triton_slot_mapping})


class _StandaloneRunnerPlatform(_CommonPlatform):
    """For the releases whose only CPU runner without Triton is the standalone one."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # vLLM does not allow that runner on x86, and calls more compiled kernels on the other named architectures.
        return CpuArchEnum.OTHER

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """Reject lists that are too long. The runner checks them only during a step, where an error is fatal."""
        from vllm.exceptions import VLLMValidationError
        from vllm.sampling_params import SamplingParams
        from vllm.v1.worker.cpu import logits_processors as tables

        if not isinstance(params, SamplingParams):
            return
        limits = {"logit_bias": tables.MAX_NUM_LOGIT_BIAS_TOKENS, "allowed_token_ids": tables.MAX_NUM_ALLOWED_TOKEN_IDS}
        if params.min_tokens:
            limits["stop_token_ids"] = tables.MAX_NUM_STOP_TOKEN_IDS - _RESERVED_EOS_TOKEN_IDS
        for field, limit in limits.items():
            if (count := len(getattr(params, field) or ())) > limit:
                raise VLLMValidationError(f"{field} has {count} tokens, and the limit is {limit}.", parameter=field)


def _require_runnable(model: Any) -> None:
    if model.runner_type == "pooling" or model.is_encoder_decoder:
        kind = "an encoder-decoder" if model.is_encoder_decoder else "an embedding, scoring or classifying"
        raise ValueError(f"Patchbay's CPU platform runs causal decoders, and this is {kind} model. Serve it on a GPU.")
    if model.quantization:
        raise ValueError(f"Patchbay's CPU platform cannot run {model.quantization} weights. Serve them on a GPU.")
    if model.use_mla or "linear_attention" in (getattr(model.hf_text_config, "layer_types", None) or ()):
        raise ValueError("Patchbay's CPU platform has no latent or linear attention. Serve this model on a GPU.")


TorchCpuPlatform = (
    _StandaloneRunnerPlatform if hasattr(CpuPlatform, "uses_standalone_cpu_model_runner") else _V1RunnerPlatform
)
