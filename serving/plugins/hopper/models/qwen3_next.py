"""The MoE block of Qwen3.5, Qwen3.6 and Qwen3-Next, whose shared expert has a sigmoid gate."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

from serving.plugins.hopper.layers.moe import Moe
from serving.plugins.hopper.layers.router import Router
from serving.plugins.hopper.layers.shared_expert import SharedExpert
from serving.plugins.hopper.layers.support import require
from serving.plugins.hopper.models.base import FusedModule


class Qwen3NextMoe(FusedModule):
    PART = "MoE blocks"

    def __init__(self, block: Any) -> None:
        runner = block.experts
        require(block.shared_expert is not None and not block.replicate_shared_expert, "this shared expert")
        self._deferred = bool(runner.moe_config.skip_final_all_reduce)
        shared = SharedExpert(block.shared_expert, block.shared_expert_gate, any_format=True)
        self._moe = Moe(runner, Router.softmax(runner), shared, deferred=self._deferred)
        self.kernels = self._moe.kernels

    def __call__(self, block: Any, hidden: Tensor) -> Tensor | None:
        if not len(hidden):
            return None
        output = self._moe(hidden.contiguous())
        return output if self._deferred else tensor_model_parallel_all_reduce(output)
