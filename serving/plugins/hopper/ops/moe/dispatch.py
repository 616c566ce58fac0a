"""Chooses an MoE layer's kernels by batch size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from serving.plugins.hopper.jit.launch import load_kernels
from serving.plugins.hopper.ops.moe import gemm, gemv
from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling
from serving.plugins.hopper.ops.moe.tuned_configs import TunedConfigs, configs_for_shape
from serving.plugins.hopper.ops.moe.weights import ExpertWeights


def _for_up_and_down(tiling: Tiling) -> GemmConfig:
    return GemmConfig(tiling, tiling)


# Keyed by the highest mean number of tokens per expert. Real routers are uneven, so each tile has room for far more.
MEMORY_BOUND_CONFIGS = {
    6: _for_up_and_down(Tiling(16, 4, 1, 4, 1, fuse_up_down=True)),
    20: _for_up_and_down(Tiling(32, 4, 1, 4, 1, fuse_up_down=True)),
    44: _for_up_and_down(Tiling(64, 2, 2, 2, 1, fuse_up_down=True)),
}
# Below this, FP8 would add error and no speed.
MIN_FP8_TOKENS_PER_EXPERT = 96
FP8_CONFIG = _for_up_and_down(Tiling(192, 3, 1, 2, 1, fp8=True))


@dataclass(frozen=True)
class MoeDispatcher:
    """`fp8` lets large batches run on FP8 tensor cores."""

    experts: ExpertWeights
    fp8: bool = False

    @property
    def _tuned(self) -> TunedConfigs:
        return configs_for_shape(self.experts.down.columns, self.experts.up.columns, self.experts.activation.gated)

    def config(self, tokens_per_expert: float) -> GemmConfig:
        if self.fp8 and tokens_per_expert >= MIN_FP8_TOKENS_PER_EXPERT:
            return FP8_CONFIG
        fitting = (config for limit, config in MEMORY_BOUND_CONFIGS.items() if tokens_per_expert <= limit)
        return next(fitting, None) or self._tuned.nearest(tokens_per_expert)

    def load(self, top_k: int) -> None:
        """Loads every kernel that `run` may launch."""
        experts = self.experts
        configs = [*MEMORY_BOUND_CONFIGS.values(), *self._tuned.by_tokens_per_expert.values()]
        kernels = gemm.kernels(configs, experts.activation)
        if self.fp8:
            kernels |= gemm.kernels([FP8_CONFIG], experts.activation)
            kernels |= {gemm.quantize_kernel(experts.up.columns), gemm.quantize_kernel(experts.down.columns)}
        for tokens in range(1, gemv.MAX_TOKENS + 1):
            if gemv.is_preferred(experts, tokens, top_k):
                kernels.update(gemv.kernels(experts, tokens, top_k))
        load_kernels(kernels)

    def run(
        self,
        hidden: Tensor,
        ids: Tensor,
        router_weights: Tensor | None,
        output: Tensor,
        *,
        weight_on_input: bool = False,
    ) -> None:
        """Takes the same tensors as `gemm.run`. `weight_on_input` needs a top-k of 1."""
        (tokens, top_k), count = ids.shape, self.experts.global_count
        if gemv.is_preferred(self.experts, tokens, top_k):
            launches = gemv.MoeGemv(self.experts, ids, router_weights, weight_on_input=weight_on_input)
            launches.down(launches.up(hidden), output)
            return
        if weight_on_input and router_weights is not None:
            hidden, router_weights = torch.mul(hidden, router_weights, out=torch.empty_like(hidden)), None
        gemm.run(self.experts, self.config(ids.numel() / count), hidden, ids, router_weights, output)
