"""An MoE block: the router, the routed experts and the all-reduce."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe import RoutedExperts

from serving.plugins.hopper.layers.router import SoftmaxRouter
from serving.plugins.hopper.layers.support import require
from serving.plugins.hopper.ops.moe.dispatch import MoeDispatcher


class ExpertsBackend(ABC):
    """The base of vLLM MoE backends whose kernels a fused layer can launch directly."""

    @abstractmethod
    def dispatcher(self, routed_experts: Any) -> MoeDispatcher:
        """Returns a dispatcher over the module's current weights."""


def has_hopper_experts(module: Any) -> bool:
    """Whether `module` contains routed experts that run on an `ExpertsBackend`."""
    methods = (each.quant_method for each in module.modules() if isinstance(each, RoutedExperts))
    kernels = (getattr(method, "moe_kernel", None) for method in methods)
    return any(isinstance(getattr(kernel, "fused_experts", None), ExpertsBackend) for kernel in kernels)


def require_only_routed_experts(runner: Any) -> None:
    """Rejects a runner that has other work between its router and its experts, or beside them."""
    config = runner.moe_config
    require(runner.shared_experts is None and runner.shared_expert_gate is None, "shared experts")
    require(config.dp_size == config.pcp_size == 1, "data or context parallelism")
    require(not config.is_sequence_parallel, "sequence parallelism")


class Moe:
    """Replaces a call of vLLM's MoE runner, which costs host time. Returns the all-reduced result."""

    def __init__(self, runner: Any, router: SoftmaxRouter) -> None:
        config, self._experts, self._router = runner.moe_config, runner.routed_experts, router
        require(has_hopper_experts(runner), "experts on another backend")
        require_only_routed_experts(runner)
        require(runner.routed_scaling_factor == 1, "a scaling factor on the experts' output")
        require(runner.routed_input_transform is None and runner.routed_output_transform is None, "latent experts")
        self._weight_on_input = self._experts.apply_router_weight_on_input
        require(not self._weight_on_input or runner.router.top_k == 1, "router weights on the input with top-k above 1")
        self.all_reduces = config.tp_size > 1 or config.ep_size > 1
        require(not (self.all_reduces and config.skip_final_all_reduce), "a deferred all-reduce")
        self.kernels = router.kernels

    def __call__(self, hidden: Tensor, gate_input: Tensor) -> Tensor:
        """Both inputs and the result are BF16 [tokens, hidden_size]."""
        weights, ids = self._router(hidden, gate_input)
        # Looked up on each call, since vLLM replaces the backend when it reloads weights.
        backend: ExpertsBackend = self._experts.quant_method.moe_kernel.fused_experts
        dispatcher, output = backend.dispatcher(self._experts), torch.empty_like(hidden)
        if self._weight_on_input:
            dispatcher.run(hidden * weights.to(hidden.dtype), ids, None, output)
        else:
            dispatcher.run(hidden, ids, weights, output)
        return tensor_model_parallel_all_reduce(output) if self.all_reduces else output
