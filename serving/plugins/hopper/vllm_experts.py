"""The expert kernels as a backend of vLLM: the `vllm.nvfp4_experts` entry point."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from serving.plugins.hopper import experts, on_hopper
from serving.plugins.hopper.layout import TILE, Projection, pack_projection
from serving.plugins.hopper.paths import Paths
from serving.plugins.hopper.precision import FP8_PREFILL_ENV, fp8_prefill
from serving.plugins.hopper.tiling import Activation
from serving.plugins.hopper.vllm_router import fuse_router

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.patchbay")

_ACTIVATIONS = {activation.value: activation for activation in Activation if activation is not Activation.NONE}


def _uncovered(config: Any) -> str | None:
    """What the kernels lack, beyond the things that vLLM asks every backend about."""
    if config.in_dtype != torch.bfloat16:
        return f"{config.in_dtype} activations"
    if config.has_bias:
        return "a bias"
    if getattr(config, "require_partial_expert_execution", False):
        # vLLM adds their outputs in a method that the fused layers bypass.
        return "experts that were pruned to constants"
    if config.swiglu_limit is not None or config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "a clamped or shifted SwiGLU"
    if config.num_local_experts > experts.MOST_EXPERTS:
        return f"more than {experts.MOST_EXPERTS} experts on a rank"
    return None


class HopperExperts(FusedMoEExpertsModular):
    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._activation = _ACTIVATIONS[moe_config.activation.value]
        self._fp8 = False
        logger.info_once("NVFP4 experts run on Patchbay's Hopper kernels.")

    def process_weights_after_loading(self, layer: Any) -> None:
        self._fp8 = fp8_prefill(os.environ)
        if self._fp8:
            logger.info_once("Large batches of NVFP4 experts run in FP8, since %s=1.", FP8_PREFILL_ENV)
        self.paths_of(layer).load(self.moe_config.experts_per_token)
        layer.on_hopper_kernels = True
        runner = get_current_vllm_config().compilation_config.static_forward_context.get(layer.layer_name)
        if runner is not None and runner.routed_experts is layer and fuse_router(runner):
            logger.info_once("Small batches are routed by Patchbay's Hopper kernel.")

    def paths_of(self, layer: Any) -> Paths:
        return self._paths(layer.w13_weight, layer.w2_weight, layer.expert_map)

    def _paths(self, w1: Tensor, w2: Tensor, expert_map: Tensor | None) -> Paths:
        up, down = Projection(w1, self.g1_alphas), Projection(w2, self.g2_alphas)
        return Paths(experts.Experts(up, down, self._activation, expert_map), self._fp8)

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        supported, reason = FusedMoEExpertsModular.is_supported_config(cls, moe_config, *scheme)
        if supported and (uncovered := _uncovered(moe_config)):
            supported, reason = False, f"kernel does not support {uncovered}"
        if not supported and cls._supports_current_device():
            logger.info_once("These NVFP4 experts get a stock backend, since Patchbay's Hopper %s.", reason)
        return supported, reason

    @staticmethod
    def executed_activation_key(_weight_key: Any, _activation_key: Any) -> None:
        """Activations are never FP4, whatever the checkpoint asks for, which VLLM_STRICT_QUANT_SCHEME may forbid."""

    @staticmethod
    def _supports_current_device() -> bool:
        return on_hopper()

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, _activation_key: Any) -> bool:
        return bool(weight_key == kNvfp4Static)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        return not parallel.use_fi_nvl_two_sided_kernels

    @staticmethod
    def _supports_shape(hidden_dim: int) -> bool:
        return hidden_dim % TILE == 0

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def repack(values: Tensor, scales: Tensor, global_scales: Tensor, *, gated: bool) -> tuple[Tensor, None, Tensor]:
        """The block scales go in among the weights, so the layer keeps no tensor of them."""
        packed = pack_projection(values, scales, global_scales, gated=gated)
        return packed.weights, None, packed.global_scales

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, hidden: Tensor, up: Tensor, _down: Tensor, ids: Tensor) -> tuple[int, ...]:
        return len(up), len(hidden), up.shape[1] * TILE, hidden.shape[1], ids.shape[1]

    def workspace_shapes(self, tokens: int, _rows: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        router_weights = None if apply_router_weight_on_input else topk_weights
        self._paths(w1, w2, expert_map).run(hidden_states.contiguous(), topk_ids, router_weights, output)
