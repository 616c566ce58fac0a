"""An MoE block: the router, the routed experts and the shared expert."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts

from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.shared_expert import SharedExpert
from serving.plugins.hopper.layers.support import require
from serving.plugins.hopper.ops.moe import gemv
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


def require_hopper_experts(module: Any) -> None:
    require(has_hopper_experts(module), "a layer without NVFP4 experts on the Hopper kernels")


def require_plain_runner(runner: Any, *, has_shared_expert: bool = False) -> None:
    """Rejects a runner that has other work between its router and its experts, or beside them."""
    config = runner.moe_config
    require(
        (runner.shared_experts is not None) == has_shared_expert and runner.shared_expert_gate is None, "shared experts"
    )
    require(config.dp_size == config.pcp_size == 1, "data or context parallelism")
    require(not config.is_sequence_parallel, "sequence parallelism")


class Moe:
    """Replaces a call of vLLM's MoE runner, which costs host time. Returns a partial sum.

    `deferred` says that the runner does the same, and leaves the all-reduce to its caller.
    """

    def __init__(
        self, runner: Any, router: Router, shared: SharedExpert | None = None, *, deferred: bool = False
    ) -> None:
        config, self._experts, self._router, self._shared = runner.moe_config, runner.routed_experts, router, shared
        require_hopper_experts(runner)
        require_plain_runner(runner, has_shared_expert=shared is not None)
        require(runner.routed_scaling_factor == 1, "a scaling factor on the experts' output")
        require(runner.routed_input_transform is None and runner.routed_output_transform is None, "latent experts")
        self._weight_on_input, self._top_k = self._experts.apply_router_weight_on_input, runner.router.top_k
        require(not self._weight_on_input or self._top_k == 1, "router weights on the input with top-k above 1")
        ranks = config.tp_size * config.ep_size
        require(ranks == get_tensor_model_parallel_world_size(), "experts that are not sharded")
        require(ranks == 1 or config.skip_final_all_reduce == deferred, "an all-reduce in another place")
        self.kernels = router.kernels + (shared.kernels if shared else [])

    def __call__(self, hidden: Tensor, gate_input: Tensor | None = None) -> Tensor:
        """The inputs and the result are BF16 [tokens, hidden_size]. By default the gate reads `hidden`."""
        # Looked up on each call, since vLLM replaces the backend when it reloads weights.
        backend: ExpertsBackend = self._experts.quant_method.moe_kernel.fused_experts
        dispatcher, gate_input = backend.dispatcher(self._experts), hidden if gate_input is None else gate_input

        def routed_experts() -> Tensor:
            (weights, ids), output = self._router(hidden, gate_input), torch.empty_like(hidden)
            dispatcher.run(hidden, ids, weights, output, weight_on_input=self._weight_on_input)
            return output

        if self._shared is None:
            return routed_experts()
        if not (self._shared.can_interleave and gemv.is_preferred(dispatcher.experts, len(hidden), self._top_k)):
            return self._shared.beside(routed_experts, hidden)
        weights, ids = self._router(hidden, gate_input)
        launches = gemv.MoeGemv(dispatcher.experts, ids, weights, weight_on_input=self._weight_on_input, overlaps=True)
        return self._shared.between(launches, hidden)
