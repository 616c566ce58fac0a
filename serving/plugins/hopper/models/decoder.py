"""Chooses at load which layers of a decoder are fused, and runs the decoder's own `forward` on them, uncompiled."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.moe import has_hopper_experts
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.shared_moe import has_shared_bf16_experts
from serving.plugins.hopper.layers.support import UnsupportedLayerError, require
from serving.plugins.hopper.models.base import ForwardState, FusedLayer
from serving.plugins.hopper.models.gemma4 import Gemma4Layer
from serving.plugins.hopper.models.qwen3_moe import Qwen3MoeLayer
from serving.plugins.hopper.vllm.compat import cudagraph_mode, logger, uses_breakable_cudagraphs

FAMILIES: dict[str, type[FusedLayer]] = {
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer": Qwen3MoeLayer,
    "vllm.model_executor.models.gemma4.Gemma4DecoderLayer": Gemma4Layer,
}
# The layers do their own all-reduces, but their speed under tensor parallelism has not been measured.
MAX_TENSOR_PARALLEL_SIZE = 1
# Beside fused layers, vLLM's run uncompiled and so slower. The limit is an estimate of where that outweighs the gain.
MAX_UNFUSED_FRACTION = 0.25


class FusedDecoder:
    """`layers` has a fused layer or vLLM's own for each layer of `decoder`."""

    def __init__(self, decoder: Any, layers: list[Any]) -> None:
        self._layers, self._norm = layers, RmsNorm(decoder.norm)
        self._compilation_config = decoder.vllm_config.compilation_config
        fused = [layer for layer in layers if isinstance(layer, FusedLayer)]
        self._has_unfused_layers = len(fused) < len(layers)
        self._warm_batch_sizes: set[int] = set()
        load_kernels({*self._norm.kernels, *(kernel for layer in fused for kernel in layer.kernels)})

    def __call__(self, decoder: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the decoder's output, or None for a step that the compiled model should run.

        Those are the memory profiling step, steps in piecewise CUDA graphs, and the warm-ups before a capture.
        Where nothing is compiled, only the first is left to vLLM.
        """
        if not is_forward_context_available() or not isinstance(get_forward_context().attn_metadata, dict):
            return None
        if self._compilation_config.mode == CompilationMode.NONE:
            return self._forward(decoder, *args, **kwargs)
        if (mode := cudagraph_mode(get_forward_context())) != CUDAGraphMode.NONE:
            return self._forward(decoder, *args, **kwargs) if mode == CUDAGraphMode.FULL else None
        tokens = (kwargs["positions"] if "positions" in kwargs else args[1]).shape[-1]
        if tokens > self._compilation_config.max_cudagraph_capture_size:
            return self._forward(decoder, *args, **kwargs)
        if self._has_unfused_layers and tokens not in self._warm_batch_sizes:
            # vLLM's uncompiled layers may JIT-compile on first use, which must not happen during a capture.
            # They also update their input in place, and the compiled model has yet to read it.
            self._warm_batch_sizes.add(tokens)
            self._forward(decoder, *map(_cloned, args), **{name: _cloned(value) for name, value in kwargs.items()})
        return None

    def _forward(self, decoder: Any, *args: Any, **kwargs: Any) -> Any:
        # The decoder itself stays as torch.compile traced it. `view` is a shallow copy with the fused layers.
        state, view = ForwardState(), object.__new__(type(decoder))
        layers = [partial(layer, state) if isinstance(layer, FusedLayer) else layer for layer in self._layers]
        vars(view).update(vars(decoder), layers=layers, norm=self._norm)
        return view.forward(*args, **kwargs)


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _has_supported_experts(module: Any) -> bool:
    return has_hopper_experts(module) or has_shared_bf16_experts(module)


def fuse_decoder(decoder: Any) -> FusedDecoder | None:
    """Returns None if no layer is fused. Logs each rejection, if the decoder has layers with supported experts."""
    if not isinstance(getattr(decoder, "layers", None), nn.ModuleList) or not _has_supported_experts(decoder.layers):
        return None
    layers = list(decoder.layers)
    try:
        _require_supported_engine(decoder.vllm_config)
        # An offloader wraps `forward`, and may fetch one layer's weights from another's.
        require(not any("forward" in vars(layer) for layer in layers), "offloaded weights")
        chosen = _choose_layers(layers, decoder.vllm_config)
        if not (count := sum(isinstance(layer, FusedLayer) for layer in chosen)):
            return None
        unfused = len(layers) - count
        require(
            unfused <= MAX_UNFUSED_FRACTION * len(layers), f"a model with {unfused} of {len(layers)} layers unfused"
        )
        fused = FusedDecoder(decoder, chosen)
    except UnsupportedLayerError as feature:
        _log_rejection("All decoder layers", str(feature))
        return None
    if unfused:
        logger.info_once("%d of %d decoder layers run on Patchbay's fused Hopper kernels.", count, len(layers))
    else:
        logger.info_once("Decoder layers run on Patchbay's fused Hopper kernels.")
    return fused


def _require_supported_engine(config: Any) -> None:
    parallel = config.parallel_config
    require(parallel.tensor_parallel_size <= MAX_TENSOR_PARALLEL_SIZE, "tensor parallelism")
    only_tensor_parallel = parallel.world_size_across_dp == parallel.tensor_parallel_size
    require(
        only_tensor_parallel and parallel.decode_context_parallel_size == 1, "pipeline, data or context parallelism"
    )
    require(config.kernel_config.linear_backend == "auto", "an explicit --linear-backend")
    require(config.lora_config is None, "LoRA")
    require(config.kv_transfer_config is None, "a KV connector")
    require(not uses_breakable_cudagraphs(config.compilation_config), "breakable CUDA graphs")
    require(not config.cache_config.kv_sharing_fast_prefill, "KV-sharing fast prefill")


def _choose_layers(layers: list[Any], config: Any) -> list[Any]:
    """Returns each layer's fused version, or else the layer itself. Logs one line per reason for a rejection."""
    # A full CUDA graph that also serves prefill would run the decode kernel on every prompt token.
    use_decode_kernel = config.compilation_config.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL
    chosen, rejected = list(layers), defaultdict(list)
    for index, (layer, next_layer) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        try:
            require(name in FAMILIES, type(layer).__name__)
            require(_has_supported_experts(layer), "a layer without NVFP4 experts on the Hopper kernels")
            chosen[index] = FAMILIES[name](layer, next_layer, use_decode_kernel=use_decode_kernel)
        except UnsupportedLayerError as feature:
            rejected[str(feature)].append(index)
    for reason, indices in rejected.items():
        _log_rejection("All decoder layers" if len(indices) == len(layers) else f"Decoder layers {indices}", reason)
    return chosen


def _log_rejection(layers: str, feature: str) -> None:
    logger.info_once("%s stay on vLLM's implementation: Patchbay's fused layers do not support %s.", layers, feature)
