"""ModelOpt's Llama 4 checkpoints, which stack all experts in one tensor and fuse gate and up, scales included."""

import uuid
from functools import partial
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.models import llama4

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, TINY_MOE, engine_config, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe, raised_in
from serving.in_engine.probes.formats import FORMATS
from serving.in_engine.probes.scales.expert_tp_split import BlockFormat, expert_output

_EXPERTS = 4
_NVFP4 = BlockFormat("weight", 4, 16)
_OK_DETAIL = "the ranks' outputs sum to the unsharded output"


@probe("fused-gate-up-scales", "Under tensor parallelism, Llama 4's NVFP4 experts load other ranks' block scales")
def fused_gate_up_scales() -> ProbeFinding:
    set_capability(B200)
    cases = {"TP1": (1, 256), "TP2": (2, 256), "TP4": (4, 256), "TP8": (8, 256), "TP8 with padding": (8, 704)}
    return check_cases(_check_rank_sum, cases, _OK_DETAIL)


@probe("stacked-expert-scales", "Under expert parallelism, Llama 4's NVFP4 experts fail to load their block scales")
def stacked_expert_scales() -> ProbeFinding:
    set_capability(B200)
    cases = {"EP2": (2, 128), "EP3": (3, 96), "EP4": (4, 128)}
    return check_cases(partial(_check_rank_sum, expert_parallel=True), cases, _OK_DETAIL)


def _check_rank_sum(ranks: int, width: int, *, expert_parallel: bool = False) -> str | None:
    torch.manual_seed(0)
    w13 = [_NVFP4.random_matrix(2 * width, HIDDEN) for _ in range(_EXPERTS)]
    w2 = [_NVFP4.random_matrix(HIDDEN, width) for _ in range(_EXPERTS)]
    inputs = torch.randn(4, HIDDEN, dtype=torch.float64)

    def output(gate_up: tuple[Any, Any], down: tuple[Any, Any]) -> Any:
        return expert_output(inputs, _NVFP4.dequantize(*gate_up), _NVFP4.dequantize(*down), gated=True)

    # The scales have the names that vLLM's multimodal wrapper gives them. The layout is [expert, in, out].
    checkpoint = {
        f"layers.0.feed_forward.experts.{name}": torch.stack(tensors).mT
        for names, experts in ((("gate_up_proj", "w13_weight_scale"), w13), (("down_proj", "w2_weight_scale"), w2))
        for name, tensors in zip(names, zip(*experts, strict=True), strict=True)
    }
    expected = torch.stack([output(*expert) for expert in zip(w13, w2, strict=True)])
    total = torch.zeros_like(expected)
    with worker_context(_llama4_config(width, expert_parallel)) as config:
        for rank in range(ranks):
            model = _model_with_sharded_experts(config, rank, ranks)
            try:
                model.load_weights(checkpoint.items())
            except (RuntimeError, ValueError) as error:
                if raised_in(error, "weight_loader"):
                    return "the experts fail to load"
                raise
            layer = model.layers[0].feed_forward.experts.routed_experts
            for expert, local in enumerate(layer.expert_map.tolist() if expert_parallel else range(_EXPERTS)):
                if local >= 0:
                    gate_up = layer.w13_weight[local], layer.w13_weight_scale[local]
                    total[expert] += output(gate_up, (layer.w2_weight[local], layer.w2_weight_scale[local]))
    error_norm = float((total - expected).norm() / expected.norm())
    return None if error_norm < 1e-9 else f"the sum over ranks has a relative error of {error_norm:.2f}"


def _llama4_config(width: int, expert_parallel: bool) -> Any:
    llama = {
        "architectures": ["Llama4ForCausalLM"],
        "model_type": "llama4_text",
        "intermediate_size": width,
        "num_local_experts": _EXPERTS,
        "num_experts": _EXPERTS,
        "quantization_config": FORMATS["ModelOpt NVFP4"],
    }
    return engine_config(TINY_MOE | llama, enable_expert_parallel=expert_parallel)


def _model_with_sharded_experts(config: Any, rank: int, ranks: int) -> Any:
    """Build a model with one rank's shard of the routed experts, no attention, and its other layers unsharded."""
    with (
        mock.patch.object(llama4, "Llama4Attention", torch.nn.Identity),
        mock.patch.object(llama4, "FusedMoEFactory", partial(llama4.FusedMoEFactory, tp_size=ranks)),
        mock.patch.object(moe_config, "get_tensor_model_parallel_rank", return_value=rank),
    ):
        # vLLM rejects a second layer of the same name.
        model = llama4.Llama4Model(vllm_config=config, prefix=f"model_{uuid.uuid4().hex}")
    for parameter in model.parameters():
        parameter.data.fill_(2)  # simulates uninitialized memory
    return model
