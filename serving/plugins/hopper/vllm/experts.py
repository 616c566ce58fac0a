"""The `vllm.nvfp4_experts` entry point: the MoE kernels as a vLLM backend."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.layers.moe import ExpertsBackend, require_plain_runner
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.support import UnsupportedLayerError
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.moe.dispatch import MoeDispatcher
from serving.plugins.hopper.ops.moe.weights import MAX_EXPERTS, WEIGHT_TILE, ExpertWeights, Projection, pack_projection
from serving.plugins.hopper.precision import FP8_PREFILL_ENV, fp8_prefill
from serving.plugins.hopper.vllm.compat import has_pruned_experts, logger, on_hopper

_ACTIVATIONS = {activation.value: activation for activation in Activation if activation is not Activation.NONE}


def _unsupported_feature(config: Any) -> str | None:
    """Names a feature that the kernels lack and that vLLM's standard backend checks do not cover."""
    if config.in_dtype != torch.bfloat16:
        return f"{config.in_dtype} activations"
    if config.has_bias:
        return "a bias"
    if has_pruned_experts(config):
        # vLLM adds their outputs in a method that the fused layers bypass.
        return "experts that were pruned to constants"
    if config.swiglu_limit is not None or config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "a clamped or shifted SwiGLU"
    if config.num_local_experts > MAX_EXPERTS:
        return f"more than {MAX_EXPERTS} experts on a rank"
    return None


def _install_fused_router(runner: Any) -> None:
    """Routes small batches with one launch in steps that run on vLLM's own layers."""
    try:
        require_plain_runner(runner)
        router = Router.softmax(runner)
    except UnsupportedLayerError as feature:
        logger.info_once("vLLM's MoE runner keeps its own router: Patchbay's does not support %s.", str(feature))
        return
    load_kernels(router.kernels)
    # The hook comes from the patch nvfp4-plugin-kernels.
    runner.plugin_router = router.route_small_batch
    logger.info_once("Small batches are routed by Patchbay's Hopper kernel.")


class HopperExperts(FusedMoEExpertsModular, ExpertsBackend):
    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._activation = _ACTIVATIONS[moe_config.activation.value]
        self._fp8 = False
        logger.info_once("NVFP4 experts run on Patchbay's Hopper kernels.")

    def process_weights_after_loading(self, layer: Any) -> None:
        self._fp8 = fp8_prefill(os.environ)
        if self._fp8:
            logger.info_once("Large batches of NVFP4 experts run in FP8, since %s=1.", FP8_PREFILL_ENV)
        self.dispatcher(layer).load(self.moe_config.experts_per_token)
        runner = get_current_vllm_config().compilation_config.static_forward_context.get(layer.layer_name)
        if runner is not None and runner.routed_experts is layer:
            _install_fused_router(runner)

    def dispatcher(self, routed_experts: Any) -> MoeDispatcher:
        return self._dispatcher(routed_experts.w13_weight, routed_experts.w2_weight, routed_experts.expert_map)

    def _dispatcher(self, w1: Tensor, w2: Tensor, expert_map: Tensor | None) -> MoeDispatcher:
        up, down = Projection(w1, self.g1_alphas), Projection(w2, self.g2_alphas)
        return MoeDispatcher(ExpertWeights(up, down, self._activation, expert_map), self._fp8)

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        supported, reason = FusedMoEExpertsModular.is_supported_config(cls, moe_config, *scheme)
        if supported and (feature := _unsupported_feature(moe_config)):
            supported, reason = False, f"kernel does not support {feature}"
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
        return hidden_dim % WEIGHT_TILE == 0

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def repack(values: Tensor, scales: Tensor, global_scales: Tensor, *, gated: bool) -> tuple[Tensor, None, Tensor]:
        """The block scales are packed with the weights, so there is no separate tensor of them."""
        packed = pack_projection(values, scales, global_scales, gated=gated)
        return packed.weights, None, packed.global_scales

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, hidden: Tensor, up: Tensor, _down: Tensor, ids: Tensor) -> tuple[int, ...]:
        return len(up), len(hidden), up.shape[1] * WEIGHT_TILE, hidden.shape[1], ids.shape[1]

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
        self._dispatcher(w1, w2, expert_map).run(hidden_states.contiguous(), topk_ids, router_weights, output)
