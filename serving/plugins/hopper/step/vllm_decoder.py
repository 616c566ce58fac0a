"""Runs a decoder's own `forward`, uncompiled, with fused layers in place of its own for the length of the call."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger

from serving.plugins.hopper.runtime import load_variants
from serving.plugins.hopper.step.vllm_attention import Step
from serving.plugins.hopper.step.vllm_gemma import GemmaLayer
from serving.plugins.hopper.step.vllm_parts import FusedNorm, NotCoveredError, require
from serving.plugins.hopper.step.vllm_qwen import QwenLayer

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.patchbay")

_FAMILIES: dict[str, type[QwenLayer | GemmaLayer]] = {
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer": QwenLayer,
    "vllm.model_executor.models.gemma4.Gemma4DecoderLayer": GemmaLayer,
}


def _require_plain(config: Any) -> None:
    require(config.parallel_config.world_size_across_dp == 1, "several GPUs")
    require(config.kernel_config.linear_backend == "auto", "a named --linear-backend")
    require(config.lora_config is None, "LoRA")
    require(config.kv_transfer_config is None, "a KV connector")
    breakable = getattr(config.compilation_config, "use_breakable_cudagraph", envs.VLLM_USE_BREAKABLE_CUDAGRAPH)
    require(not breakable, "breakable CUDA graphs")
    require(not config.cache_config.kv_sharing_fast_prefill, "fast prefill")


class FusedDecoder:
    def __init__(self, decoder: Any, family: type[QwenLayer | GemmaLayer]) -> None:
        config, layers = decoder.vllm_config, list(decoder.layers)
        _require_plain(config)
        require(not any("forward" in vars(layer) for layer in layers), "offloaded weights")
        # A graph that also serves prompts would attend token by token.
        decodes = config.compilation_config.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL
        following = [*(layer.input_layernorm for layer in layers[1:]), decoder.norm]
        self._layers = {
            layer: family(layer, norm, decodes=decodes) for layer, norm in zip(layers, following, strict=True)
        }
        self._graphs = config.compilation_config
        self._norm = FusedNorm(decoder.norm)
        load_variants({variant for part in (*self._layers.values(), self._norm) for variant in part.variants})

    def _takes(self, positions: Tensor) -> bool:
        """All but the step that profiles memory, those with piecewise graphs, and the warm-ups before a capture."""
        if not is_forward_context_available() or not isinstance(get_forward_context().attn_metadata, dict):
            return False
        if (mode := get_forward_context().cudagraph_runtime_mode) != CUDAGraphMode.NONE:
            return bool(mode == CUDAGraphMode.FULL)
        return bool(positions.shape[-1] > self._graphs.max_cudagraph_capture_size)

    def __call__(self, decoder: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._takes(kwargs["positions"] if "positions" in kwargs else args[1]):
            return None
        step = Step()
        forwards = {layer: partial(fused, step) for layer, fused in self._layers.items()}
        try:
            for module, forward in (*forwards.items(), (decoder.norm, self._norm)):
                vars(module)["forward"] = forward
            return decoder.forward(*args, **kwargs)
        finally:
            for module in (*forwards, decoder.norm):
                vars(module).pop("forward", None)


def fuse(decoder: Any) -> FusedDecoder | None:
    """For a decoder of a known family, all of whose layers have experts on the Hopper kernels."""
    layers = list(getattr(decoder, "layers", ()))
    kinds = {f"{type(layer).__module__}.{type(layer).__name__}" for layer in layers}
    if len(kinds) != 1 or (family := _FAMILIES.get(kinds.pop())) is None or not all(map(_has_hopper_experts, layers)):
        return None
    try:
        fused = FusedDecoder(decoder, family)
    except NotCoveredError as lack:
        logger.info_once("Decoder layers stay as vLLM compiles them, as Patchbay's do not cover %s.", str(lack))
        return None
    logger.info_once("Decoder layers run on Patchbay's fused Hopper kernels.")
    return fused


def _has_hopper_experts(layer: Any) -> bool:
    experts = [module.routed_experts for module in layer.modules() if hasattr(module, "routed_experts")]
    return any(hasattr(each, "on_hopper_kernels") for each in experts)
