"""The expert kernels as a backend of vLLM: the `vllm.nvfp4_experts` entry point."""

from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from serving.plugins.hopper import experts, on_hopper
from serving.plugins.hopper.layout import TILE, Projection, pack_projection
from serving.plugins.hopper.schedules import nearest_ladder
from serving.plugins.hopper.tiling import Activation

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.patchbay")

_ACTIVATIONS = {activation.value: activation for activation in Activation if activation is not Activation.NONE}


def _uncovered(config: Any) -> str | None:
    """What the kernels lack, beyond the things that vLLM asks every backend about."""
    if config.in_dtype != torch.bfloat16:
        return f"{config.in_dtype} activations"
    if config.has_bias:
        return "a bias"
    if config.swiglu_limit is not None or config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "a clamped or shifted SwiGLU"
    if config.num_local_experts > experts.MOST_EXPERTS:
        return f"more than {experts.MOST_EXPERTS} experts on a rank"
    return None


class HopperExperts(FusedMoEExpertsModular):
    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._activation = _ACTIVATIONS[moe_config.activation.value]
        width = moe_config.intermediate_size_per_partition
        self._ladder = nearest_ladder(width, moe_config.hidden_dim, self._activation.gated)
        experts.load_kernels(self._ladder.rungs.values(), self._activation)
        logger.info_once("NVFP4 experts run on Patchbay's Hopper kernels.")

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
        """Activations stay BF16 whatever the checkpoint asks for, which VLLM_STRICT_QUANT_SCHEME may forbid."""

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
        up, down = Projection(w1, self.g1_alphas), Projection(w2, self.g2_alphas)
        layer = experts.Experts(up, down, self._activation, expert_map)
        schedule = self._ladder.at(topk_ids.numel() / layer.global_count)
        router_weights = None if apply_router_weight_on_input else topk_weights
        experts.run_experts(layer, schedule, hidden_states.contiguous(), topk_ids, router_weights, output)
