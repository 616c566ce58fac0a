"""The decoder layer of GLM-5 and DeepSeek-V3.2, and of their MTP draft models, in decode steps."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

from serving.plugins.hopper.layers.linear import Mlp
from serving.plugins.hopper.layers.moe import Moe
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.shared_expert import SharedExpert
from serving.plugins.hopper.layers.sparse_mla import SparseMlaAttention
from serving.plugins.hopper.layers.support import UnsupportedLayerError, require
from serving.plugins.hopper.models.base import FusedModule, cloned
from serving.plugins.hopper.models.engine_support import require_supported_engine
from serving.plugins.hopper.vllm.compat import cudagraph_mode, logger


class GlmLayer(FusedModule):
    """As in vLLM's layer, the output is a partial sum, whose all-reduce vLLM fuses with the next norm."""

    def __init__(self, layer: Any) -> None:
        require_supported_engine(config := layer.self_attn._vllm_config)
        self._graphs, self._warm_batch_sizes = config.compilation_config, set[int]()
        require(not layer.use_sequence_parallel, "sequence parallelism")
        self._attention, self._ffn = SparseMlaAttention(layer.self_attn), _feed_forward(layer.mlp)
        self.kernels = self._attention.kernels + (self._ffn.kernels if self._ffn else [])

    def __call__(
        self, layer: Any, positions: Tensor, hidden: Tensor, residual: Tensor | None, normalized: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        context = get_forward_context()
        # A piecewise graph is replayed on prompts, and a batch with fewer rows than positions is sharded by token.
        if not isinstance(context.attn_metadata, dict) or cudagraph_mode(context) == CUDAGraphMode.PIECEWISE:
            return None
        if len(hidden) != len(positions) or not self._attention.supports_step(len(hidden)):
            return None
        if self._graphs.cudagraph_mode.has_piecewise_cudagraphs() and len(hidden) not in self._warm_batch_sizes:
            # This may be the warm-up before a piecewise capture, in which vLLM's layer must not compile. So both run.
            self._warm_batch_sizes.add(len(hidden))
            self._forward(layer, positions, *map(cloned, (hidden, residual, normalized)))
            return None
        return self._forward(layer, positions, hidden, residual, normalized)

    def _forward(
        self, layer: Any, positions: Tensor, hidden: Tensor, residual: Tensor | None, normalized: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            hidden, residual = layer.input_layernorm(hidden) if normalized is None else normalized, hidden
        else:
            hidden, residual = fused_allreduce_rms_norm(hidden, residual, layer.input_layernorm)
        attended = self._attention(positions, hidden)
        hidden, total = fused_allreduce_rms_norm(attended, residual, layer.post_attention_layernorm)
        return (self._ffn or layer.mlp)(hidden), total


def _feed_forward(block: Any) -> Moe | Mlp | None:
    """Returns None for a block that stays vLLM's, such as the draft model's with its BF16 experts."""
    try:
        if not hasattr(block, "experts"):
            return Mlp(block, deferred=True, any_format=True)
        shared = None if block.shared_experts is None else SharedExpert(block.shared_experts, any_format=True)
        return Moe(block.experts, Router.biased_sigmoid(block.experts), shared, deferred=True)
    except UnsupportedLayerError as feature:
        logger.info_once("Some feed-forward blocks stay vLLM's: Patchbay's do not support %s.", str(feature))
        return None
