"""Static input scales of experts, where a token is quantized on one rank and multiplied on another."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.kernels import install_weight_kernels
from serving.in_engine.fake_gpu.layers import expert_layer, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_OWN_SCALE, _OTHER_RANKS_SCALE = 1.0, 4.0


@probe("dispatched-input-scales", "With data and expert parallelism, ranks disagree on the experts' input scales")
def dispatched_input_scales() -> ProbeFinding:
    set_capability(B200)
    install_weight_kernels()
    backends = {"ModelOpt FP8": "triton", "Quark FP8": "triton", "compressed-tensors NVFP4": "flashinfer_cutlass"}
    cases = {format: (format, backend) for format, backend in backends.items()}
    return check_cases(_check_input_scale, cases, "every rank uses the largest input scale across ranks")


def _check_input_scale(format: str, backend: str) -> str | None:
    from vllm.distributed import parallel_state

    with worker_context(config_for(format, moe_backend=backend)) as config:
        layer = expert_layer(config.quant_config, 128)
        for parameter in layer.parameters():
            parameter.data.fill_(_OWN_SCALE)
        parallel = layer.moe_config.moe_parallel_config
        parallel.use_ep, parallel.dp_size, parallel.all2all_backend = True, 2, "allgather_reducescatter"
        with (
            mock.patch.object(parallel_state, "_EP", mock.MagicMock()),
            mock.patch.object(torch.distributed, "all_reduce", _maximum_with_other_rank),
        ):
            layer.quant_method.process_weights_after_loading(layer)
            scales = layer.quant_method.get_fused_moe_quant_config(layer)
    used = scales.a1_scale if scales.a1_gscale is None else 1 / scales.a1_gscale
    return None if (used == _OTHER_RANKS_SCALE).all() else "a rank keeps the largest scale of its own experts"


def _maximum_with_other_rank(tensor: Any, **_: Any) -> None:
    tensor.clamp_(min=_OTHER_RANKS_SCALE)
