"""Chooses at load which layers of a decoder are fused, and runs the decoder's own `forward` on them, uncompiled."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import nn
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.moe import has_hopper_experts
from serving.plugins.hopper.layers.norm import RmsNorm
from serving.plugins.hopper.layers.shared_moe import has_shared_bf16_experts
from serving.plugins.hopper.layers.support import UnsupportedLayerError, require
from serving.plugins.hopper.models.base import ForwardState, FusedLayer, class_name, cloned, log_fusion, log_rejection
from serving.plugins.hopper.models.engine_support import require_supported_engine
from serving.plugins.hopper.models.gemma4 import Gemma4Layer
from serving.plugins.hopper.models.gemma4_mtp import Gemma4MtpLayer
from serving.plugins.hopper.models.llama4 import Llama4Layer
from serving.plugins.hopper.models.qwen3_moe import Qwen3MoeLayer
from serving.plugins.hopper.vllm.compat import cudagraph_mode, uses_breakable_cudagraphs

FAMILIES: dict[str, type[FusedLayer]] = {
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer": Qwen3MoeLayer,
    "vllm.model_executor.models.gemma4.Gemma4DecoderLayer": Gemma4Layer,
    "vllm.model_executor.models.gemma4_mtp.Gemma4MTPDecoderLayer": Gemma4MtpLayer,
    "vllm.model_executor.models.llama4.Llama4DecoderLayer": Llama4Layer,
}
# vLLM compiles this draft model as a whole, and its decoder is `model`. It has no experts.
_GEMMA_DRAFT = "vllm.model_executor.models.gemma4_mtp.Gemma4MTP"
# Beside fused layers, vLLM's run uncompiled and so slower. The limit is an estimate of where that outweighs the gain.
MAX_UNFUSED_FRACTION = 0.25


class FusedDecoder:
    """`layers` has a fused layer or vLLM's own for each layer of `decoder`."""

    def __init__(self, decoder: Any, layers: list[Any]) -> None:
        self._layers, self._norm = layers, RmsNorm(_layers_owner(decoder).norm)
        self._compilation_config = decoder.vllm_config.compilation_config
        fused = [layer for layer in layers if isinstance(layer, FusedLayer)]
        is_sharded = decoder.vllm_config.parallel_config.tensor_parallel_size > 1
        self._needs_warm_up = is_sharded or len(fused) < len(layers)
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
        if self._needs_warm_up and tokens not in self._warm_batch_sizes:
            # vLLM's uncompiled layers and its collectives may JIT-compile or allocate on first use, which must not
            # happen during a capture. The layers also update their input in place, before the compiled model reads it.
            self._warm_batch_sizes.add(tokens)
            self._forward(decoder, *map(cloned, args), **{name: cloned(value) for name, value in kwargs.items()})
        return None

    def _forward(self, decoder: Any, *args: Any, **kwargs: Any) -> Any:
        state, owner = ForwardState(), _layers_owner(decoder)
        layers = [partial(layer, state) if isinstance(layer, FusedLayer) else layer for layer in self._layers]
        view = _view(owner, layers=layers, norm=self._norm)
        return (view if owner is decoder else _view(decoder, model=view)).forward(*args, **kwargs)


def _layers_owner(decoder: Any) -> Any:
    return decoder.model if class_name(decoder) == _GEMMA_DRAFT else decoder


def _view(module: Any, **replaced: Any) -> Any:
    """A shallow copy, so that the module itself stays as torch.compile traced it."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), **replaced)
    return view


def _has_supported_experts(module: Any) -> bool:
    return has_hopper_experts(module) or has_shared_bf16_experts(module)


def fuse_decoder(decoder: Any) -> FusedDecoder | None:
    """Returns None if no layer is fused. Logs each rejection, if the decoder has layers with supported experts."""
    modules, is_draft = getattr(_layers_owner(decoder), "layers", None), class_name(decoder) == _GEMMA_DRAFT
    if not isinstance(modules, nn.ModuleList) or not (is_draft or _has_supported_experts(modules)):
        return None
    layers, part = list(modules), "Draft layers" if is_draft else "Decoder layers"
    try:
        require_supported_engine(decoder.vllm_config)
        require(not uses_breakable_cudagraphs(decoder.vllm_config.compilation_config), "breakable CUDA graphs")
        # An offloader wraps `forward`, and may fetch one layer's weights from another's.
        require(not any("forward" in vars(layer) for layer in layers), "offloaded weights")
        chosen = _choose_layers(layers, decoder.vllm_config, part)
        if not (count := sum(isinstance(layer, FusedLayer) for layer in chosen)):
            return None
        unfused = len(layers) - count
        require(
            unfused <= MAX_UNFUSED_FRACTION * len(layers), f"a model with {unfused} of {len(layers)} layers unfused"
        )
        fused = FusedDecoder(decoder, chosen)
    except UnsupportedLayerError as feature:
        log_rejection(f"All {part.lower()}", str(feature))
        return None
    log_fusion(f"{count} of {len(layers)} {part.lower()}" if unfused else part)
    return fused


def _choose_layers(layers: list[Any], config: Any, part: str) -> list[Any]:
    """Returns each layer's fused version, or else the layer itself. Logs one line per reason for a rejection."""
    chosen, rejected = list(layers), defaultdict(list)
    for index, (layer, next_layer) in enumerate(zip(layers, [*layers[1:], None], strict=True)):
        try:
            require(class_name(layer) in FAMILIES, type(layer).__name__)
            chosen[index] = FAMILIES[class_name(layer)](layer, next_layer, config)
        except UnsupportedLayerError as feature:
            rejected[str(feature)].append(index)
    for reason, indices in rejected.items():
        log_rejection(f"All {part.lower()}" if len(indices) == len(layers) else f"{part} {indices}", reason)
    return chosen
